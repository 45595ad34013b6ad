"""The delta rule on Hopper: describes a call to the kernels in csrc/gated_delta_rule/cuda."""

from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import modes, native
from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright._runtime.binding import stream_reader
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.cuda import config

_DIM = 128
_MAX_TOKENS = 1 << 29
_MAX_HEADS = 1 << 26  # of all sequences together, or of all rows of a pool
_VIEWS = ("q", "k", "v", "o", "g", "beta", "A_log", "dt_bias", "state", "state_indices")
_PREFILL_VIEWS = (*_VIEWS, "final_state", "cu_seqlens")


def chunk_gated_delta_rule(call: Chunk) -> Launch[Chunk]:
    _require_served(call)
    heads, device = call.v.shape[2], call.q.device.index
    if not heads or not call.q.shape[0]:
        return do_nothing
    for tensor in (call.q, call.k, call.v, call.o):
        if tensor.numel() and not tma_supports(tensor):
            raise Declined(f"the copy engine cannot follow the strides {list(tensor.stride())}")
    schedule = config.choose(
        call.q.shape[0] * call.q.shape[1],
        call.sequences,
        heads,
        longest=call.q.shape[1],
        in_order=call.cu_seqlens is None or call.order is not None,
        num_sms=torch.cuda.get_device_properties(device).multi_processor_count,
        batch_invariant=modes.batch_invariant,
    )
    extension = native.load("gated_delta_rule")
    params = _describe(extension, call, _PREFILL_VIEWS)
    run = extension.Prefill(
        params,
        **_target(call),
        **schedule._asdict(),
        state_is_mapped=_can_map(call.state),
        final_is_mapped=_can_map(call.final_state),
    ).run
    if not schedule.cuts:
        return lambda call: run(call, None)
    maps = (2 * schedule.cuts, heads, _DIM, _DIM)
    return lambda call: run(call, call.q.new_empty(maps, dtype=torch.float32))


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    _require_served(call)
    if not call.v.numel():
        return do_nothing
    if not (in_vectors([call.state], 4) or in_vectors([call.state.mT], 4)):
        raise Declined("it needs a state with one contiguous axis, aligned to 16 bytes")
    extension = native.load("gated_delta_rule")
    return extension.Decode(_describe(extension, call, _VIEWS), **_target(call)).run


def _require_served(call: Chunk | Recurrent) -> None:
    require_hopper(call.q.device)
    if call.q.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {call.q.dtype}")
    batches, tokens, heads, value_dim = call.v.shape
    if (call.q.shape[3], value_dim) != (_DIM, _DIM):
        raise Declined(f"it takes K = V = {_DIM}, not {call.q.shape[3]} and {value_dim}")
    if not in_vectors([rows for rows in (call.q, call.k, call.v, call.o) if rows.numel()], 8):
        raise Declined("it needs q, k, v and out in contiguous rows that are aligned to 16 bytes")
    states = max(call.sequences, 0 if call.state is None else call.state.shape[0])
    if batches * tokens > _MAX_TOKENS or states * heads > _MAX_HEADS:
        raise Declined(f"it takes up to {_MAX_TOKENS} tokens, and {_MAX_HEADS} states of a head")


def _can_map(states: Tensor | None) -> bool:
    """Whether the copy engine moves these states, which is faster than value by value."""
    if states is None or states.dtype != torch.float32 or not states.numel():
        return False
    return in_vectors([states], 4) and tma_supports(states)


def _target(call: Chunk | Recurrent) -> dict[str, object]:
    device, is_bf16 = call.q.device.index, call.q.dtype == torch.bfloat16
    return {"is_bf16": is_bf16, "device": device, "stream": stream_reader(device)}


def _describe(extension: Any, call: Chunk | Recurrent, views: tuple[str, ...]) -> Any:
    params = extension.Params()
    for name in views:
        if (view := getattr(call, name)) is not None:
            if call.state_v_first and name in ("state", "final_state"):
                view = view.mT
            is_wide = view.dtype in (torch.float32, torch.int64)
            setattr(params, name, extension.View(view.stride(), is_wide))
    params.batches, params.tokens, params.key_heads, _ = call.q.shape
    params.heads, params.sequences = call.v.shape[2], call.sequences
    params.state_rows = 0 if call.state is None else call.state.shape[0]
    params.null_index = call.null_index
    params.normalises = call.use_qk_l2norm_in_kernel
    params.beta_is_logit = call.use_beta_sigmoid_in_kernel
    return params
