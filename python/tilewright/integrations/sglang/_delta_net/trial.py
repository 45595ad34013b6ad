"""Compares our `forward` with SGLang's, under its back end, on random weights and small pools."""

import dataclasses
from collections.abc import Collection, Sequence
from copy import deepcopy
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_exec, mamba_cache_chunk_size
from torch import Tensor

from tilewright.integrations._compatibility import Incompatible, named_parameters, require_signature
from tilewright.integrations._trial import Normal, altered, require_close
from tilewright.integrations.sglang._delta_net.layer import Split, forward, serve

_ROWS = 6


class Request(NamedTuple):
    tokens: int
    row: int
    start: int = 0  # the tokens that it has had
    checkpoint: int | None = None  # the row in which it leaves one for the radix cache


@torch.no_grad()
def require_same_results(layer: Any, split: Split, modes: Collection[Any], backend: Any) -> None:
    """`layer` and `backend` stay as they are. Raises `Incompatible` if ours differs."""
    require_signature(type(layer).forward, named_parameters(forward))
    kind = type(getattr(backend, "linear_attn_backend", backend)).__name__
    if kind != "GDNAttnBackend":
        raise Incompatible(f"its attention back end is {kind}")

    chunk = mamba_cache_chunk_size()
    checkpoint = 3 if get_exec().mamba.enable_mamba_extra_buffer else None
    batches = {
        ForwardMode.DECODE: [Request(1, 2, chunk, checkpoint), Request(1, 1, chunk)],
        ForwardMode.EXTEND: [Request(5, 4), Request(chunk + 6, 1, chunk, checkpoint)],
    }
    for mode, requests in batches.items():
        if mode in modes:
            ours, theirs = _stand_in(layer), _stand_in(layer)
            serve(ours, split, modes)
            results = (_results(one, backend, mode, requests) for one in (ours, theirs))
            for what, *pair in zip(("output", "window", "state"), *results, strict=True):
                require_close(f"the {what} of its {mode.name.lower()}", *pair)


def describe(mode: Any, requests: Sequence[Request], device: torch.device) -> Any:
    """As the scheduler would. A request's index is also its row of the pools."""

    def tensor(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    lengths, starts = [r.tokens for r in requests], [r.start for r in requests]
    ends, tokens = [r.start + r.tokens for r in requests], tensor([0] * sum(lengths)).long()
    rows = tensor([r.row for r in requests]).long()
    batch = ForwardBatch(mode, len(requests), tokens, rows, tensor(ends), tokens, sum(ends))
    if mode.is_extend():
        batch.extend_seq_lens, batch.extend_seq_lens_cpu = tensor(lengths), lengths
        batch.extend_prefix_lens, batch.extend_prefix_lens_cpu = tensor(starts), starts
        batch.extend_start_loc = tensor([0, *accumulate(lengths[:-1])])
    if any(tracked := [r.checkpoint is not None for r in requests]):
        batch.mamba_track_mask = tensor(tracked).bool()
        batch.mamba_track_indices = tensor([r.checkpoint or 0 for r in requests]).long()
        batch.mamba_track_seqlens = tensor(ends).long()
        batch.mamba_prefill_track_mask_cpu, batch.mamba_track_seqlens_cpu = tracked, ends
    return batch


def _results(layer: Any, backend: Any, mode: Any, requests: list[Request]) -> list[Tensor]:
    """The outputs, and both pools."""
    sizes, linear = layer.attn, backend.linear_attn_backend
    normal = Normal(sizes.conv_weights.device, sizes.conv_weights.dtype)
    cache = linear.state_layer_cache(sizes.layer_id)
    window, state = (
        normal(_ROWS, *pool.shape[1:], dtype=pool.dtype) for pool in (cache.conv[0], cache.temporal)
    )
    state /= 32  # so that one token's write shows beside it
    state[4] = window[4] = 0  # SGLang clears the rows of a new request
    cache = dataclasses.replace(cache, conv=[window], temporal=state)
    linear = altered(
        linear,
        req_to_token_pool=altered(linear.req_to_token_pool, get_mamba_indices=Tensor.int),
        _translate_mamba_indices=lambda rows: rows,
        state_layer_cache=lambda _: cache,
        _track_pools=lambda: None,
    )
    batch = describe(mode, requests, state.device)
    linear.init_forward_metadata(batch)
    with forward_context(ForwardContext(altered(backend, linear_attn_backend=linear))):
        out = layer.forward(normal(len(batch.input_ids), sum(_widths(sizes))), batch)
    return [out, window, state]


def _widths(sizes: Any) -> list[int]:
    """Of the two input projections."""
    return [sizes.q_dim + sizes.k_dim + 2 * sizes.v_dim, 2 * sizes.num_v_heads]


def _stand_in(layer: Any) -> Any:
    """The layer with random weights that forget slowly, and no projections."""
    attention, norm = layer.attn, deepcopy(layer.norm)
    normal = Normal(attention.conv_weights.device, attention.conv_weights.dtype)

    def like(tensor: Tensor) -> Tensor:
        return normal(*tensor.shape, dtype=tensor.dtype) / 2

    norm.weight.copy_(like(norm.weight))
    weights = {
        "conv_weights": like(attention.conv_weights),
        "bias": None if attention.bias is None else like(attention.bias),
        "A_log": like(attention.A_log),
        "dt_bias": like(attention.dt_bias) - 4,
    }
    stand_in = altered(
        layer,
        attn=altered(attention, **weights),
        norm=norm,
        _forward_input_proj=lambda x: [p.contiguous() for p in x.split(_widths(attention), 1)],
        out_proj=lambda x: (x, None),
    )
    vars(stand_in).pop("forward", None)  # ours, if SGLang is building its back ends anew
    return stand_in
