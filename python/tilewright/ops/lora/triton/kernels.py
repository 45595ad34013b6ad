"""The Triton kernels of shrink and expand.

A program takes one of the plan's tiles, TOKENS tokens of one adapter, in one of up to three slices.
To shrink, it multiplies one block of RANKS ranks over one part of K, and stores the fp32
result as it is. Whoever reads those partial sums adds them in order, so there are no atomics. To
expand, it multiplies one block of COLUMNS columns over the adapter's true rank.

A tile's programs are neighbours in the grid, so that they share its rows through the L2 cache.

`x_axis` is the stride of x along that axis. ALIGNED promises unit strides along the last axes, and
rows that start and end on 16 bytes. `ranks` and `scales` are read only if their flag is set.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import dot, kernel, multiple_of, round_to, tile, widen
from tilewright.ops.lora.table import TILE_FIELDS, TILE_SIZES, TOKENS_FIELD

SLICES = 3
_FIELDS = tl.constexpr(TILE_FIELDS)
_TOKENS_FIELD = tl.constexpr(TOKENS_FIELD)
_SMALL = tl.constexpr(TILE_SIZES[0])
_SEARCHED_AT_ONCE = tl.constexpr(128)


@kernel
def shrink(
    x,
    a0,
    a1,
    a2,
    partials,
    table,
    ranks,
    scales,
    scale: tl.float32,
    tiles_start: tl.int64,
    order_start: tl.int64,
    tokens: tl.int32,
    first_slice: tl.int32,
    max_rank: tl.int32,
    has_ranks: tl.int32,
    ranks_slice: tl.int64,
    ranks_adapter: tl.int64,
    has_scales: tl.int32,
    scales_adapter: tl.int64,
    slices: tl.int32,
    parts: tl.int32,
    k: tl.int32,
    x_token: tl.int64,
    x_column: tl.int64,
    a_adapter: tl.int64,
    a_rank: tl.int64,
    a_column: tl.int64,
    packed: tl.int32,
    partials_part: tl.int64,
    partials_slice: tl.int64,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Fill the tiles' rows of `partials` [parts, S, T, R], with zeros past true ranks."""
    program, rank_block = _divmod(tl.program_id(0), tl.cdiv(max_rank, RANKS))
    program, own_slice = _divmod(program, slices)
    index, part = _divmod(program, parts)
    adapter, start, count = _read_tile(table, tiles_start, index, tokens, TOKENS)
    if count == 0:
        return

    token, present = _read_tokens(table + order_start + start, count, tokens, TOKENS)
    slice_ = (first_slice + own_slice).to(tl.int64)
    ranks += slice_ * ranks_slice + adapter * ranks_adapter
    true_rank = read_rank(ranks, has_ranks != 0, max_rank)
    scale = tl.load(scales + adapter * scales_adapter, has_scales != 0, scale)
    rank = rank_block * RANKS + tl.arange(0, RANKS)
    used = rank < true_rank

    x_rows = x + token * x_token
    a_row = tl.where(packed != 0, slice_ * true_rank, 0) + rank
    a_rows = _pick(own_slice, a0, a1, a2) + adapter * a_adapter + a_row * a_rank
    k = multiple_of(k, 8 if ALIGNED else 1)
    steps = tl.cdiv(k, BLOCK_K) * (rank_block * RANKS < true_rank)
    share = tl.cdiv(steps, parts)
    acc = tl.zeros([TOKENS, RANKS], tl.float32)
    for step in range(part * share, tl.minimum((part + 1) * share, steps)):
        column = step * BLOCK_K + tl.arange(0, BLOCK_K)
        inputs = load_tile(x_rows, present, column, column < k, x_column, ALIGNED)
        weights = load_tile(a_rows, used, column, column < k, a_column, ALIGNED)
        acc = dot(inputs, weights.T, acc)

    rows = partials + part.to(tl.int64) * partials_part + slice_ * partials_slice + token * max_rank
    acc = tl.where(used[None, :], acc * scale, 0.0)
    tl.store(rows[:, None] + rank[None, :], acc, present[:, None] & (rank < max_rank)[None, :])


@kernel
def add_partials(
    partials,
    hidden,
    table,
    ids_start: tl.int64,
    parts: tl.int32,
    size: tl.int64,
    tokens: tl.int32,
    max_rank: tl.int32,
    hidden_slice: tl.int64,
    hidden_token: tl.int64,
    hidden_rank: tl.int64,
    BLOCK: tl.constexpr,
):
    """Put the sum of `partials` [parts, size] in `hidden`, or zeros for a token in no tile."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, rank = _divmod(index, max_rank)
    slice_, token = _divmod(row, tokens)
    planned = (index < size) & (token < tl.load(table + _TOKENS_FIELD))
    live = tl.load(table + ids_start + token, planned, -1) >= 0
    total = _sum_parts(partials + index, live, parts, size, False)
    hidden += slice_ * hidden_slice + token * hidden_token + rank * hidden_rank
    tl.store(hidden, round_to(total, hidden.dtype.element_ty), index < size)


@kernel
def expand(
    hidden,
    b0,
    b1,
    b2,
    y,
    table,
    ranks,
    tiles_start: tl.int64,
    order_start: tl.int64,
    tokens: tl.int32,
    first_slice: tl.int32,
    max_rank: tl.int32,
    has_ranks: tl.int32,
    ranks_slice: tl.int64,
    ranks_adapter: tl.int64,
    accumulate: tl.int32,
    parts: tl.int32,
    hidden_part: tl.int64,
    hidden_slice: tl.int64,
    hidden_token: tl.int64,
    hidden_rank: tl.int64,
    width0: tl.int32,
    width1: tl.int32,
    width2: tl.int32,
    b0_adapter: tl.int64,
    b1_adapter: tl.int64,
    b2_adapter: tl.int64,
    b_column: tl.int64,
    b_rank: tl.int64,
    offset: tl.int64,
    y_token: tl.int64,
    y_column: tl.int64,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Expand the sum of `hidden` [parts, S, T, R] into y. A slice that is absent has width 0."""
    VECTOR: tl.constexpr = 8 if ALIGNED else 1
    end0 = tl.cdiv(width0, COLUMNS)
    end1 = end0 + tl.cdiv(width1, COLUMNS)
    index, block = _divmod(tl.program_id(0), end1 + tl.cdiv(width2, COLUMNS))
    own_slice = (block >= end0).to(tl.int32) + (block >= end1).to(tl.int32)
    slice_ = (first_slice + own_slice).to(tl.int64)
    adapter, start, count = _read_tile(table, tiles_start, index, tokens, TOKENS)
    ranks += slice_ * ranks_slice + adapter * ranks_adapter
    true_rank = read_rank(ranks, (has_ranks != 0) & (count != 0), max_rank)
    if (count == 0) | ((true_rank == 0) & (accumulate != 0)):
        return

    token, present = _read_tokens(table + order_start + start, count, tokens, TOKENS)
    column = (block - _pick(own_slice, 0, end0, end1)) * COLUMNS + tl.arange(0, COLUMNS)
    in_slice = column < multiple_of(_pick(own_slice, width0, width1, width2), VECTOR)
    offset = offset.to(tl.int64) + _pick(own_slice, 0, width0, width0 + width1)
    outputs = tile(y + token * y_token + offset * y_column, column, y_column, ALIGNED)
    written = present[:, None] & in_slice[None, :]
    before = tl.load(outputs, written & (accumulate != 0), 0.0)

    hidden_rows = hidden + slice_ * hidden_slice + token * hidden_token
    b_adapter = _pick(own_slice, b0_adapter, b1_adapter, b2_adapter)
    b_rows = _pick(own_slice, b0, b1, b2) + adapter * b_adapter + column.to(tl.int64) * b_column
    acc = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for step in range(tl.cdiv(true_rank, RANKS)):
        # Loads take whole vectors. What they bring from past the true rank may be NaN.
        rank = step * RANKS + tl.arange(0, RANKS)
        loaded, used = rank < tl.cdiv(true_rank, VECTOR) * VECTOR, (rank < true_rank)[None, :]
        inputs = tile(hidden_rows, rank, hidden_rank, ALIGNED)
        weights = load_tile(b_rows, in_slice, rank, loaded, b_rank, ALIGNED)
        mask = present[:, None] & loaded[None, :]
        summed = _sum_parts(inputs, mask, parts, hidden_part, ALIGNED)
        weights = tl.where(used, weights, tl.zeros_like(weights))
        acc = add_update(tl.where(used, summed, 0.0), weights, acc)
    tl.store(outputs, round_to(widen(before) + acc, before.dtype), written)


@triton.jit
def add_update(hidden, weights, acc):
    """`acc + hidden @ weights.T`, with `hidden` in the weights' precision and fp32's range."""
    if weights.dtype == tl.float16:
        acc = dot(_round_to_tf32(hidden), widen(weights).T, acc)
    else:
        acc = dot(round_to(hidden, weights.dtype), weights.T, acc)
    return acc


@triton.jit
def _round_to_tf32(value):
    """To nearest, ties to even. The tensor cores would truncate."""
    bits = value.to(tl.int32, bitcast=True)
    bits = (bits + 0xFFF + ((bits >> 13) & 1)) & -0x2000
    return tl.where(value == value, bits.to(tl.float32, bitcast=True), value)


@triton.jit
def _divmod(value, divisor):
    return value // divisor, value % divisor


@triton.jit
def _pick(index, first, second, third):
    return tl.where(index == 0, first, tl.where(index == 1, second, third))


@triton.jit
def _read_tile(table, tiles_start, index, tokens, TOKENS: tl.constexpr):
    """The adapter, start and count of the call's tile of that number. Past the last, count is 0."""
    records = table + tiles_start
    total = tl.load(table + (0 if TOKENS == _SMALL else 1))
    adapter, start, count = read_record(records, index)  # does not wait for the header
    if tl.load(table + _TOKENS_FIELD) > tokens:
        index = _find_tile(records, total, index, tokens)
        adapter, start, count = read_record(records, tl.where(index < total, index, 0))
    return adapter, start, tl.where(index < total, count, 0)


@triton.jit
def read_record(records, index):
    record = records + index.to(tl.int64) * _FIELDS
    return tl.load(record).to(tl.int64), tl.load(record + 1), tl.load(record + 2)


@triton.jit
def _find_tile(records, total, wanted, tokens):
    """Where number `wanted` is, among the tiles that start below `tokens`. `total` if nowhere."""
    found, served = 0, 0
    for first in range(0, total, _SEARCHED_AT_ONCE):
        index = first + tl.arange(0, _SEARCHED_AT_ONCE)
        first_token = tl.load(records + index.to(tl.int64) * _FIELDS + 3, index < total, tokens)
        is_served = (first_token < tokens).to(tl.int32)
        is_earlier = (served + tl.cumsum(is_served, axis=0) <= wanted) & (index < total)
        found += tl.sum(is_earlier.to(tl.int32), axis=0)
        served += tl.sum(is_served, axis=0)
    return found


@triton.jit
def _read_tokens(order, count, tokens, TOKENS: tl.constexpr):
    """The token in each row of a tile, and whether it is one of the call's."""
    row = tl.arange(0, TOKENS)
    token = tl.load(order + row, row < count, tokens)
    return token.to(tl.int64), token < tokens


@triton.jit
def read_rank(entry, is_given, max_rank):
    return tl.minimum(tl.maximum(tl.load(entry, is_given, max_rank), 0), max_rank)


@triton.jit
def load_tile(rows, row_mask, columns, column_mask, column_stride, ALIGNED: tl.constexpr):
    mask = row_mask[:, None] & column_mask[None, :]
    return tl.load(tile(rows, columns, column_stride, ALIGNED), mask, 0.0)


@triton.jit
def _sum_parts(pointers, mask, parts, part_stride, ALIGNED: tl.constexpr):
    total = widen(tl.load(pointers, mask, 0.0))
    part_stride = multiple_of(part_stride.to(tl.int64), 8 if ALIGNED else 1)
    for part in tl.range(1, parts, loop_unroll_factor=3):
        total += widen(tl.load(pointers + part * part_stride, mask, 0.0))
    return total
