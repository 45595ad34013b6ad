"""The indexer's top-k on Hopper: plans a call for score.cu and select.cu in csrc/indexer/cuda."""

import math
from typing import NamedTuple

from torch import Tensor

from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.indexer.topk.calls import TopK
from tilewright.ops.indexer.topk.scratch import SCRATCH_BYTES, served_room

_MAX_HEADS, _MAX_HEAD_DIM, _MAX_COUNT = 64, 128, 1 << 30
_STAGE_KEYS, _CONSUMER_COLUMNS = 128, 128
_MAX_ROWS = 1 << 16
_START_IN_STAGES = 3  # the time that a block takes to find its queries and its first keys
_MAX_WAVES = 8
_LONGEST_SHORT_ROW = 1 << 15


class Plan(NamedTuple):
    rows: int  # in a batch
    room: int  # the most keys that a sequence can have
    pitch: int  # of the rows of radix keys
    consumers: int  # in a scoring block
    parts: int  # into which a tile's keys are cut
    min_stages: int  # in a part
    select_threads: int
    keys_in_copy: int = 0  # by TMA, or 0 if each goes by itself


def indexer_topk(call: TopK) -> Launch[TopK]:
    require_hopper(call.q.device)
    (tokens, heads, head_dim), device = call.q.shape, call.q.device
    if heads > _MAX_HEADS or head_dim > _MAX_HEAD_DIM:
        needed = f"up to {_MAX_HEADS} heads of up to {_MAX_HEAD_DIM} values"
        raise Declined(f"it needs {needed}, and got {heads} of {head_dim}")
    sequences, room = len(call.block_table), served_room(call)
    if (largest := max(tokens, sequences, call.top_k)) > _MAX_COUNT:
        raise Declined(f"it counts up to {_MAX_COUNT}, and needs {largest}")
    if not call.indices.numel():
        return do_nothing
    plan = choose(tokens, sequences, heads, room, count_sms(device))
    keys = call.k_cache[:, :, 0]
    keys_in_vectors = _has_vectors(keys)
    return bind(
        "indexer",
        "topk",
        call,
        device,
        plan=plan._replace(keys_in_copy=_keys_in_copy(keys) if keys_in_vectors else 0),
        q_in_vectors=_has_vectors(call.q),
        keys_in_vectors=keys_in_vectors,
    )


def _has_vectors(codes: Tensor) -> bool:
    return codes.numel() > 0 and in_vectors([codes], 16)


def _keys_in_copy(keys: Tensor) -> int:
    """A copy stays within a page and a stage, and fills whole groups of eight rows."""
    count = math.gcd(keys.shape[1], _STAGE_KEYS)
    fits = len(keys) <= _MAX_COUNT and tma_supports(keys)
    return count if count >= 8 and fits else 0


def choose(tokens: int, sequences: int, heads: int, room: int, num_sms: int) -> Plan:
    """The lengths are on the device, so this takes each to be `room`. No choice changes a bit."""
    stages = max(math.ceil(room / _STAGE_KEYS), 1)
    consumer_queries = _CONSUMER_COLUMNS // (32 if heads <= 32 else 64)
    # Consumers share their keys, which pays once a sequence has queries for more than one.
    consumers = 3 if tokens > consumer_queries * sequences else 1
    resident = num_sms * (2 if consumers == 1 else 1)

    rows = min(SCRATCH_BYTES // (4 * (stages * _STAGE_KEYS + 1)), _MAX_ROWS)
    if tokens > rows > num_sms:
        rows -= rows % num_sms  # a block selects each
    rows = min(rows, tokens)
    tiles = math.ceil(rows / (consumers * consumer_queries))

    def duration(parts: int) -> float:
        """Unequal lengths leave the SMs idle for some part of a block's time."""
        waves = math.ceil(tiles * parts / resident) + 0.25
        return waves * (math.ceil(stages / parts) + _START_IN_STAGES)

    max_parts = max(min(stages // _START_IN_STAGES, _MAX_WAVES * resident // tiles), 1)
    parts = min(range(1, max_parts + 1), key=duration)
    # Two small blocks hide each other's barriers, and one large one keeps more loads in flight.
    threads = 512 if rows > num_sms and room <= _LONGEST_SHORT_ROW else 1024
    return Plan(rows, room, stages * _STAGE_KEYS, consumers, parts, _START_IN_STAGES, threads)
