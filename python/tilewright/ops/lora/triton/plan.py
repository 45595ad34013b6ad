"""The Triton kernel that writes a plan's table: a counting sort in one launch.

A group is the tokens of one adapter, or of the base model. Each program places one span of the
tokens. It counts the whole batch for itself, which costs less than a second launch would, so
programs never wait for each other. Groups are counted a window at a time, and windows with no
tokens are skipped: one variant serves any number of tokens and slots. One more program, the
last, finds the spread.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel
from tilewright.ops.lora.table import (
    SPREAD_FIELD,
    SPREAD_RUN,
    SPREAD_SLOTS,
    TILE_FIELDS,
    TILE_SIZES,
    TOKENS_FIELD,
)

WARPS = 8
PLACED_AT_ONCE = tl.constexpr(64)
_COUNTED_AT_ONCE = tl.constexpr(1024)
_WINDOW = tl.constexpr(256)
_NO_GROUP = tl.constexpr(2**31 - 1)

_FIELDS = tl.constexpr(TILE_FIELDS)
_TOKENS_FIELD = tl.constexpr(TOKENS_FIELD)
_SPREAD_FIELD, _SPREAD_RUN, _SPREAD_SLOTS = map(
    tl.constexpr, (SPREAD_FIELD, SPREAD_RUN, SPREAD_SLOTS)
)
_SMALL, _LARGE = map(tl.constexpr, TILE_SIZES)


@kernel
def settle():
    """It starts once the sort's writes are visible, and the next kernel cannot start before it."""
    return


@kernel
def sort_tokens(
    ids,
    table,
    ids_stride: tl.int64,
    tokens: tl.int32,
    max_loras: tl.int32,
    span: tl.int32,
    small_start: tl.int64,
    large_start: tl.int64,
    ids_start: tl.int64,
    order_start: tl.int64,
):
    """`x_start` is where part x of the table starts. Small and large are the two sizes of tile."""
    batch = (ids, ids_stride, max_loras)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(table + _SPREAD_FIELD, _spread(batch, tokens))
        return
    begin = tl.program_id(0) * span
    end = tl.minimum(begin + span, tokens)
    lane = tl.arange(0, PLACED_AT_ONCE)

    lowest = 0  # the window's first group
    earlier_tokens, earlier_small, earlier_large = 0, 0, 0  # what the windows before it hold
    while lowest != _NO_GROUP:
        seen, next_before = _count(batch, 0, begin, lowest)
        unseen, next_after = _count(batch, begin, tokens, lowest)
        sizes = seen + unseen
        tiled = tl.where(tl.arange(0, _WINDOW) == max_loras - lowest, 0, sizes)
        starts, earlier_tokens = _lay_out(sizes, earlier_tokens)
        first_small, earlier_small = _lay_out(tl.cdiv(tiled, _SMALL), earlier_small)
        first_large, earlier_large = _lay_out(tl.cdiv(tiled, _LARGE), earlier_large)

        for first in range(begin, end, PLACED_AT_ONCE):
            token = first + lane
            group = _load_groups(batch, token, end)
            slot, inside = _find_slots(group, lowest)
            ahead = (group[:, None] == group[None, :]) & (lane[:, None] > lane[None, :])
            place = tl.gather(seen, slot, 0) + tl.sum(ahead.to(tl.int32), axis=1)  # in its group

            adapter = tl.where(group == max_loras, -1, group)
            start = tl.gather(starts, slot, 0) + place
            tl.store(table + ids_start + token, adapter, inside)
            tl.store(table + order_start + start, token, inside)

            rest = (adapter, start, tl.gather(sizes, slot, 0) - place, token)
            live = inside & (adapter >= 0)
            _open_tiles(table + small_start, first_small, slot, place, rest, live, _SMALL)
            _open_tiles(table + large_start, first_large, slot, place, rest, live, _LARGE)
            if first + PLACED_AT_ONCE < end:
                seen += _count(batch, first, first + PLACED_AT_ONCE, lowest)[0]
        lowest = tl.minimum(next_before, next_after)

    if tl.program_id(0) == 0:
        tl.store(table, earlier_small)
        tl.store(table + 1, earlier_large)
        tl.store(table + _TOKENS_FIELD, tokens)


@triton.jit
def _load_groups(batch, token, end):
    """Each token's group. The base model's is `max_loras`, so that it sorts last."""
    ids, stride, max_loras = batch
    value = tl.load(ids + token.to(tl.int64) * stride, token < end, -1)
    group = tl.where((value >= 0) & (value < max_loras), value, max_loras).to(tl.int32)
    return tl.where(token < end, group, _NO_GROUP)


@triton.jit
def _find_slots(group, lowest):
    """Each group's index in the window, and whether it has one."""
    inside = (group >= lowest) & (group < lowest + _WINDOW)
    return tl.where(inside, group - lowest, 0), inside


@triton.jit
def _count(batch, begin, end, lowest):
    """Among some tokens: the size of each group of the window, and the first group past it."""
    sizes = tl.zeros([_WINDOW], tl.int32)
    beyond = tl.full([_COUNTED_AT_ONCE], _NO_GROUP, tl.int32)
    for first in range(begin, end, _COUNTED_AT_ONCE):
        group = _load_groups(batch, first + tl.arange(0, _COUNTED_AT_ONCE), end)
        slot, inside = _find_slots(group, lowest)
        sizes += tl.histogram(slot, _WINDOW, inside)
        beyond = tl.where(group >= lowest + _WINDOW, tl.minimum(beyond, group), beyond)
    return sizes, tl.min(beyond, axis=0)


@triton.jit
def _spread(batch, tokens):
    lane = tl.arange(0, _COUNTED_AT_ONCE)
    spread = 0
    for first in range(0, tokens, _COUNTED_AT_ONCE):
        group = _load_groups(batch, first + lane, tokens)
        place = lane // _SPREAD_RUN * _SPREAD_SLOTS + group % _SPREAD_SLOTS
        sizes = tl.histogram(
            place, _COUNTED_AT_ONCE // _SPREAD_RUN * _SPREAD_SLOTS, group < batch[2]
        )
        spread += tl.sum((sizes > 0).to(tl.int32), axis=0)
    return spread


@triton.jit
def _lay_out(lengths, start):
    """Put runs end to end from `start`: where each starts, and where the last ends."""
    return start + tl.cumsum(lengths, axis=0) - lengths, start + tl.sum(lengths, axis=0)


@triton.jit
def _open_tiles(records, first_tiles, slot, place, rest, live, SIZE: tl.constexpr):
    """Every SIZE-th token of a group records a tile of the `rest` of the group, itself included."""
    adapter, start, count, token = rest
    tile = tl.gather(first_tiles, slot, 0) + place // SIZE
    record, opens = records + tile.to(tl.int64) * _FIELDS, live & (place % SIZE == 0)
    tl.store(record, adapter, opens)
    tl.store(record + 1, start, opens)
    tl.store(record + 2, tl.minimum(count, SIZE), opens)
    tl.store(record + 3, token, opens)
