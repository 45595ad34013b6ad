"""The delta rule as the net calls it, on what the convolution leaves."""

from torch import Tensor

from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.net.calls import Prefill, Step, sizes_of


def split_heads(call: Step | Prefill, mixed: Tensor) -> list[Tensor]:
    """Views of [..., C] as the heads of q, k and v."""
    sizes = sizes_of(call)
    shapes = [(sizes.heads, sizes.key_dim)] * 2 + [(sizes.value_heads, sizes.value_dim)]
    parts = mixed.split([heads * size for heads, size in shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def as_chunk(call: Prefill, mixed: Tensor, raw: Tensor | None, homes: Tensor) -> Chunk:
    """The rule on `mixed` [T, C]. Its outputs go to `raw` [T, HV, V], or else over v.

    `homes` stands for `state_indices`, with -1 for each sequence that has nothing to do.
    """
    chunk = _stateless(call, mixed[None], call.g[None], call.beta[None])
    return chunk._replace(
        o=chunk.v if raw is None else raw[None],
        state_indices=homes,
        pool=call.state,
        cu_seqlens=call.cu_seqlens,
        order=call.order,
        chunk_offsets=call.chunk_offsets,
        chunk_indices=call.chunk_indices,
        sequence_count=call.sequence_count,
    )


def as_short_chunks(call: Step, mixed: Tensor, tokens: Tensor) -> Chunk:
    """The rule on `mixed` [N, 1, C], one of `tokens` for each sequence. Its outputs go over v."""
    return _stateless(call, mixed, call.g[tokens, None], call.beta[tokens, None])


def _stateless(call: Step | Prefill, mixed: Tensor, g: Tensor, beta: Tensor) -> Chunk:
    q, k, v = split_heads(call, mixed)
    return Chunk(
        q=q,
        k=k,
        v=v,
        g=g,
        beta=beta,
        o=v,
        scale=sizes_of(call).scale,
        A_log=call.A_log,
        dt_bias=call.dt_bias,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        state_v_first=True,
        state_indices=None,
        null_index=-1,
        initial_state=None,
        pool=None,
        final_state=None,
        cu_seqlens=None,
        order=None,
        chunk_offsets=None,
        chunk_indices=None,
        sequence_count=None,
    )
