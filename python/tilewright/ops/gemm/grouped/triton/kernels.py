"""The Triton kernel of the grouped GEMM.

A program takes one chunk of a group's rows by BLOCK_N columns. The grid has as many chunks as any
offsets could need, and the programs of those that are left over do nothing.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel
from tilewright.ops.gemm.triton.matrices import load, store
from tilewright.ops.gemm.triton.numeric import convert, mma

_GROUPS_AT_ONCE = tl.constexpr(256)


@kernel
def multiply_groups(
    a,
    b,
    offsets,
    out,
    scale_a,
    scale_b,
    gather,
    scatter,
    weights,
    m: tl.int32,
    groups: tl.int32,
    k: tl.int32,
    n: tl.int32,
    a_rows: tl.int32,
    out_rows: tl.int32,
    a_row: tl.int64,
    a_column: tl.int64,
    b_group: tl.int64,
    b_row: tl.int64,
    b_column: tl.int64,
    offsets_step: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    scale_a_row: tl.int64,
    scale_a_column: tl.int64,
    scale_b_group: tl.int64,
    scale_b_row: tl.int64,
    scale_b_column: tl.int64,
    gather_step: tl.int64,
    scatter_step: tl.int64,
    weights_step: tl.int64,
    A_LAYOUT: tl.constexpr,
    B_LAYOUT: tl.constexpr,
    OUT_LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """`m` counts the sorted rows. With scales, BLOCK_N x BLOCK_K is one of their blocks."""
    across = tl.cdiv(n, BLOCK_N)
    chunk, block = tl.program_id(0) // across, tl.program_id(0) % across
    group, first, end = _find_chunk(chunk, offsets, offsets_step, groups, m, BLOCK_M)
    if first >= end:
        return
    rows, columns = first + tl.arange(0, BLOCK_M), block * BLOCK_N + tl.arange(0, BLOCK_N)
    sources = _look_up(gather, gather_step, rows, rows < end, a_rows)
    targets = _look_up(scatter, scatter_step, rows, sources < a_rows, out_rows)

    b += group * b_group
    if scale_a is not None:
        scale_a += sources.to(tl.int64) * scale_a_row
        scale_b += group * scale_b_group + block.to(tl.int64) * scale_b_column
    ks = tl.arange(0, BLOCK_K)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for step in range(tl.cdiv(k, BLOCK_K)):
        steps, rest = tl.cast(step, tl.int64), k - step * BLOCK_K
        done = steps * BLOCK_K
        left = load((a + done * a_column, a_rows, rest, a_row, a_column), sources, ks, A_LAYOUT)
        right = load((b + done * b_row, rest, n, b_row, b_column), ks, columns, B_LAYOUT)
        if scale_a is None:
            acc = mma(left, right, acc, False)
        else:
            of_a = tl.load(scale_a + steps * scale_a_column, sources < a_rows, 0.0)
            factors = of_a * tl.load(scale_b + steps * scale_b_row)
            acc = tl.fma(mma(left, right, tl.zeros_like(acc), False), factors[:, None], acc)

    if weights is not None:
        weights += targets.to(tl.int64) * weights_step
        acc *= tl.load(weights, targets < out_rows, 0.0)[:, None]
    result = convert(acc, out.dtype.element_ty)
    store((out, out_rows, n, out_row, out_column), targets, columns, result, OUT_LAYOUT)


@triton.jit
def _find_chunk(chunk, offsets, step, groups, m, BLOCK_M: tl.constexpr):
    """Its group and first row, and the group's end. Groups stop at the first bad offset."""
    group, first, end, chunks_before, first_bad = 0, 0, 0, 0, groups
    for start in range(0, groups, _GROUPS_AT_ONCE):
        these = start + tl.arange(0, _GROUPS_AT_ONCE)
        places = offsets + these.to(tl.int64) * step
        starts, ends = tl.load(places, these < groups, 0), tl.load(places + step, these < groups, 0)
        is_bad = (starts < 0) | (ends < starts) | (ends > m)
        first_bad = tl.minimum(first_bad, tl.min(tl.where(is_bad, these, groups)))
        starts, ends = starts.to(tl.int32), ends.to(tl.int32)
        chunks = tl.where(these < first_bad, tl.cdiv(ends - starts, BLOCK_M), 0)
        place = chunk - (chunks_before + tl.cumsum(chunks) - chunks)
        holds = (place >= 0) & (place < chunks)
        group += tl.sum(tl.where(holds, these, 0))
        first += tl.sum(tl.where(holds, starts + place * BLOCK_M, 0))
        end += tl.sum(tl.where(holds, ends, 0))
        chunks_before += tl.sum(chunks)
    return tl.cast(group, tl.int64), first, end


@triton.jit
def _look_up(indices, step, rows, wanted, limit):
    """The rows' indices, or with none the rows themselves. Padding gets `limit`."""
    if indices is not None:
        rows = tl.load(indices + rows.to(tl.int64) * step, wanted, -1)
    return tl.where(wanted & (rows >= 0) & (rows < limit), rows, limit).to(tl.int32)
