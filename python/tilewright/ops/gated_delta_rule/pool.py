"""Moves states between a call's tensors and fp32 [N, HV, K, V], with no read-back."""

import torch
from torch import Tensor

from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent


def live(call: Chunk | Recurrent) -> Tensor:
    """[N]: whether each sequence is real, and not padding."""
    is_live = call.q.new_ones(call.sequences, dtype=torch.bool)
    if isinstance(call, Chunk) and call.sequence_count is not None:
        is_live &= torch.arange(call.sequences, device=is_live.device) < call.sequence_count
    if call.state_indices is not None and call.state is not None:
        indices = call.state_indices.long()
        is_live &= (indices >= 0) & (indices < len(call.state)) & (indices != call.null_index)
    return is_live


def key_first(call: Chunk | Recurrent, states: Tensor) -> Tensor:
    """A view of the call's `states` as [rows, HV, K, V]."""
    return states.mT if call.state_v_first else states


def read(call: Chunk | Recurrent, *, v_first: bool = False) -> Tensor:
    """A contiguous copy of the states that the sequences start from. Padding starts from zeros."""
    sizes = (call.q.shape[3], call.v.shape[3])[:: -1 if v_first else 1]
    states = call.q.new_empty(call.sequences, call.v.shape[2], *sizes, dtype=torch.float32)
    source = call.state if call.initial_state is None else call.initial_state
    if source is None or len(source) == 0:
        return states.zero_()
    source = source if v_first == call.state_v_first else source.mT
    if call.state_indices is not None:
        source = source[call.state_indices.clamp(0, len(source) - 1)]
    return states.copy_(_without_padding(call, source))


def _without_padding(call: Chunk | Recurrent, states: Tensor) -> Tensor:
    may_replay = isinstance(call, Chunk) and call.sequence_count is not None
    if call.state_indices is None and not may_replay:
        return states
    return states.where(live(call)[:, None, None, None], 0)


def write(call: Chunk | Recurrent, states: Tensor) -> None:
    """Store the states that the sequences end with, wherever the call wants them."""
    if isinstance(call, Chunk) and call.final_state is not None:
        key_first(call, call.final_state).copy_(_without_padding(call, states))
    pool = call.pool if isinstance(call, Chunk) else call.state
    if pool is None or len(pool) == 0 or len(states) == 0:
        return
    if call.state_indices is None:
        key_first(call, pool).copy_(states)
    else:
        _write_live_rows(key_first(call, pool), call.state_indices, live(call), states)


def _write_live_rows(pool: Tensor, indices: Tensor, is_live: Tensor, states: Tensor) -> None:
    """Picking out the live rows would read their count back, so padding repeats a live write.

    If all is padding, it writes row 0 as it is.
    """
    sources = torch.arange(len(indices), device=indices.device).where(
        is_live, is_live.int().argmax()
    )
    rows = indices[sources].where(is_live.any(), 0)
    pool[rows] = states[sources].to(pool.dtype).where(is_live.any(), pool[:1])
