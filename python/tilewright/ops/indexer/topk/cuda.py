"""The indexer's top-k on Hopper: plans a call for score.cu and select.cu in csrc/indexer/cuda."""

import contextlib
import math
from typing import NamedTuple

from torch import Tensor

from tilewright._runtime.backend import (
    Declined,
    DoesNotFit,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.indexer import pages
from tilewright.ops.indexer.topk import scratch
from tilewright.ops.indexer.topk.calls import TopK

_MAX_HEADS, _MAX_HEAD_DIM, _MAX_COUNT = 64, 128, 1 << 30
_STAGE_KEYS = 64
_MAX_ROWS = 1 << 16
_TILE_ROWS = 12  # which the queries of every scoring tile divide
# A span is what one block of a cluster selects from. Registers hold the longer of these.
_MIN_SPAN, _HELD_SPAN = 1 << 12, 1 << 14
_MAX_MARKED = 1 << 17  # the longest span whose marks shared memory holds


class Plan(NamedTuple):
    rows: int  # in a batch
    pitch: int  # of the rows of radix keys
    row_bytes: int  # of scratch memory
    num_sms: int
    cluster: int  # the blocks that select a row


def indexer_topk(call: TopK) -> Launch[TopK]:
    require_hopper(call.q.device)
    (tokens, heads, head_dim), device = call.q.shape, call.q.device
    if heads > _MAX_HEADS or head_dim > _MAX_HEAD_DIM:
        needed = f"up to {_MAX_HEADS} heads of up to {_MAX_HEAD_DIM} values"
        raise Declined(f"it needs {needed}, and got {heads} of {head_dim}")
    sequences, room = len(call.block_table), scratch.served_room(call)
    if (largest := max(tokens, sequences, call.top_k)) > _MAX_COUNT:
        raise Declined(f"it counts up to {_MAX_COUNT}, and needs {largest}")
    if not call.indices.numel():
        return do_nothing
    keys, scales = (view[:, :, 0] for view in pages.split(call.k_cache, call.k_scale_cache))

    def launch_of(plan: Plan) -> Launch[TopK]:
        return bind(
            "indexer",
            "topk",
            call,
            device,
            plan=plan,
            room=room,
            keys=keys,
            scales=scales,
            q_in_vectors=_has_vectors(call.q),
            keys_in_vectors=_has_vectors(keys),
            keys_in_copy=_keys_in_copy(keys, scales[..., 0]),
        )

    plan = choose(tokens, room, count_sms(device))
    while plan.cluster > 1:  # a slice of a GPU may hold only smaller ones
        with contextlib.suppress(DoesNotFit):
            return launch_of(plan)
        plan = plan._replace(cluster=plan.cluster // 2)
    return launch_of(plan)


def _has_vectors(values: Tensor) -> bool:
    return values.numel() > 0 and in_vectors([values], 16 // values.itemsize)


def _keys_in_copy(keys: Tensor, scales: Tensor) -> int:
    """A copy stays within a page and a stage, and fills whole groups of eight rows. 0 for none."""
    count = math.gcd(keys.shape[1], _STAGE_KEYS)
    fits = len(keys) <= _MAX_COUNT and tma_supports(keys)
    return count if count >= 8 and fits and _has_vectors(keys) and _has_vectors(scales) else 0


def choose(tokens: int, room: int, num_sms: int) -> Plan:
    """The lengths are on the device, so this takes each to be `room`. No choice changes a bit."""
    pitch = max(math.ceil(room / _STAGE_KEYS), 1) * _STAGE_KEYS
    row_bytes = 4 * pitch + (pitch // 8 if pitch > _MAX_MARKED else 0)
    rows = scratch.rows_at_once(min(tokens, _MAX_ROWS), _TILE_ROWS, row_bytes)
    # Clusters of more than two leave some SMs of each group over.
    fitting = max(min(num_sms // rows, 2), num_sms * 7 // 8 // rows)
    useful = 16 if room > 8 * _HELD_SPAN else min(room // _MIN_SPAN, 8)
    blocks = max(min(fitting, useful), 1)
    return Plan(rows, pitch, row_bytes, num_sms, cluster=1 << blocks.bit_length() - 1)
