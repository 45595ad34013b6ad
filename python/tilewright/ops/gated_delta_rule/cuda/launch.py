"""The delta rule on Hopper: plans a call for the kernels in csrc/gated_delta_rule/cuda."""

import torch
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright._runtime.binding import bind, count_sms
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.cuda import config

_DIM = 128
_MAX_TOKENS = 1 << 29
_MAX_HEADS = 1 << 26  # of all sequences together, or of all rows of a pool


def chunk_gated_delta_rule(call: Chunk) -> Launch[Chunk]:
    _require_served(call)
    heads = call.v.shape[2]
    if not heads or not call.q.shape[0]:
        return do_nothing
    for tensor in (call.q, call.k, call.v, call.o):
        if tensor.numel() and not tma_supports(tensor):
            raise Declined(f"TMA cannot follow the strides {list(tensor.stride())}")
    schedule = config.choose(
        call.q.shape[0] * call.q.shape[1],
        call.sequences,
        heads,
        longest=call.q.shape[1],
        in_order=call.cu_seqlens is None or call.order is not None,
        num_sms=count_sms(call.q.device),
        batch_invariant=modes.batch_invariant,
    )
    return bind(
        "gated_delta_rule",
        "prefill",
        call,
        call.q.device,
        schedule=schedule,
        state_is_mapped=_can_map(call.state),
        final_is_mapped=_can_map(call.final_state),
    )


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    _require_served(call)
    if not call.v.numel():
        return do_nothing
    if not (in_vectors([call.state], 4) or in_vectors([call.state.mT], 4)):
        raise Declined("it needs a state with one contiguous axis, aligned to 16 bytes")
    return bind("gated_delta_rule", "decode", call, call.q.device)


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
    """Whether TMA moves these states, which is faster than value by value."""
    if states is None or states.dtype != torch.float32 or not states.numel():
        return False
    return in_vectors([states], 4) and tma_supports(states)
