"""The memory in which the top-k's GPU kernels keep the scores of a batch of queries."""

import math

from tilewright._runtime.backend import Declined
from tilewright.ops.indexer.topk.calls import TopK

SCRATCH_BYTES = 192 << 20
MAX_KEYS = 1 << 25  # one query's scores must fit


def served_room(call: TopK) -> int:
    """The keys that a row of the block table spans, and so the length of a row of scores."""
    if (room := call.block_table.shape[1] * call.k_cache.shape[1]) > MAX_KEYS:
        raise Declined(f"it needs up to {MAX_KEYS} keys in a sequence, and got {room}")
    return room


def rows_at_once(tokens: int, queries: int, row_bytes: int) -> int:
    """Batches of equal size that fit the scratch memory, in whole tiles of queries if one fits."""
    fitting = SCRATCH_BYTES // row_bytes
    unit = queries if fitting >= queries else 1
    units = math.ceil(tokens / unit)
    batches = math.ceil(units / (fitting // unit))
    return min(math.ceil(units / batches) * unit, tokens)
