"""Our ops, under the names and with the arguments of the kernels that Kimi's layers call.

Gates are raw, tensors are [1, T, ...], and states are [V, K].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import chunk_kda, recurrent_kda
from tilewright.integrations.vllm._kda.checkpoints import cuts_of

_NULL_ROW = 0  # of the pool: vLLM's padding
_OPTIONS: dict[str, Any] = {"state_v_first": True, "use_beta_sigmoid_in_kernel": True}


def chunk_kda_with_fused_gate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    g_bias: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    inputs = (q, k, v, raw_g, raw_beta)
    rule: Callable[..., Any] = partial(
        chunk_kda,
        A_log=A_log,
        dt_bias=g_bias,
        lower_bound=lower_bound,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        **_OPTIONS,
    )
    if checkpoint_state is None:
        return rule(
            *inputs, scale, initial_state, output_final_state, cu_seqlens=cu_seqlens, out=out
        )

    assert initial_state is not None and cu_seqlens is not None and checkpoint_offsets is not None
    cuts, states = (
        cuts_of(cu_seqlens, checkpoint_offsets),
        initial_state.to(torch.float32, copy=True),
    )
    o, _ = rule(*inputs, scale, states, cu_seqlens=cuts.bounds, state_indices=cuts.rows, out=out)
    checkpoint_state.copy_(states)
    if len(cuts.tail_tokens):
        tails = (tensor.index_select(1, cuts.tail_tokens) for tensor in inputs)
        rest, _ = rule(
            *tails, scale, states, cu_seqlens=cuts.tail_bounds, state_indices=cuts.tail_owners
        )
        o.index_copy_(1, cuts.tail_tokens, rest)
    return o, states if output_final_state else None


def _flashkda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    out: Tensor,
    final_state: Tensor,
    workspace: Tensor,
    checkpoint_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`workspace` is FlashKDA's scratch, which nothing reads afterwards."""
    _, states = chunk_kda_with_fused_gate(
        *(q, k, v, g, beta, A_log, dt_bias),
        initial_state=initial_state,
        output_final_state=True,
        lower_bound=lower_bound,
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=cu_seqlens,
        out=out,
        checkpoint_state=checkpoint_state,
        checkpoint_offsets=checkpoint_offsets,
    )
    assert states is not None
    return out, final_state.copy_(states)


def fused_recurrent_kda_packed_decode(
    mixed_qkv: Tensor,
    raw_g: Tensor,
    raw_beta: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    lower_bound: float | None,
    initial_state: Tensor,
    state_indices: Tensor,
    scale: float | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`mixed_qkv` is [T, 3 H K], and `initial_state` is the pool."""
    q, k, v = mixed_qkv.unflatten(1, (3, *raw_g.shape[2:])).split(1, dim=1)
    o = recurrent_kda(
        *(q, k, v, raw_g.transpose(0, 1), raw_beta.transpose(0, 1), initial_state),
        scale=scale,
        state_indices=state_indices,
        null_index=_NULL_ROW,
        A_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        use_qk_l2norm_in_kernel=True,
        out=None if out is None else out.transpose(0, 1),
        **_OPTIONS,
    )
    return o.transpose(0, 1), initial_state
