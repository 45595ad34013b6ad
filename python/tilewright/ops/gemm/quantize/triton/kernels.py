"""The Triton kernel of `quantize_fp8`. A program takes GROUPS groups, and reads them twice."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import fp8_code, kernel, multiple_of, tile, widen
from tilewright.ops.gemm.gated.triton.kernels import is_live, load_gated
from tilewright.ops.gemm.quantize.calls import LARGEST_CODE, LEAST_SCALE

_LARGEST_CODE, _LEAST_SCALE = tl.constexpr(LARGEST_CODE), tl.constexpr(LEAST_SCALE)


@kernel
def quantize_groups(
    x,
    codes,
    scales,
    live_rows,
    scatter,
    rows: tl.int32,
    code_rows: tl.int64,
    copies: tl.int32,
    groups_in_row: tl.int32,
    length: tl.int32,
    power_of_two: tl.int32,
    x_row: tl.int64,
    x_column: tl.int64,
    codes_row: tl.int64,
    codes_column: tl.int64,
    scales_row: tl.int64,
    scales_column: tl.int64,
    scatter_row: tl.int64,
    scatter_copy: tl.int64,
    GATE: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    index = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    row, group = (index // groups_in_row).to(tl.int64), (index % groups_in_row).to(tl.int64)
    sources = x + row * x_row + group * length * x_column
    live, width = is_live(row, rows, live_rows), groups_in_row * length
    if ALIGNED:
        length = multiple_of(length, 16)

    # As integers, magnitudes keep their order, and NaN is the largest.
    largest = tl.zeros([GROUPS], tl.int32)
    for start in range(0, length, WIDTH):
        columns = start + tl.arange(0, WIDTH)
        inside = live[:, None] & (columns < length)[None, :]
        values = widen(load_gated(sources, columns, x_column, width, inside, GATE, ALIGNED))
        largest = tl.maximum(largest, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1))
    scale = _scale(largest.to(tl.float32, bitcast=True), power_of_two)

    for copy in range(copies):
        target, is_written = row, live
        if scatter is not None:
            entries = scatter + row * scatter_row + tl.cast(copy, tl.int64) * scatter_copy
            target = tl.load(entries, live, -1).to(tl.int64)
            is_written = (target >= 0) & (target < code_rows)
        tl.store(scales + target * scales_row + group * scales_column, scale, is_written)
        targets = codes + target * codes_row + group * length * codes_column
        for start in range(0, length, WIDTH):
            columns = start + tl.arange(0, WIDTH)
            inside = is_written[:, None] & (columns < length)[None, :]
            values = widen(load_gated(sources, columns, x_column, width, inside, GATE, ALIGNED))
            code = fp8_code(tl.div_rn(values, scale[:, None]), tl.float8e4nv)
            tl.store(tile(targets, columns, codes_column, ALIGNED), code, inside)


@triton.jit
def _scale(largest, power_of_two):
    scale = tl.div_rn(largest, _LARGEST_CODE)
    scale = tl.where(scale < _LEAST_SCALE, _LEAST_SCALE, scale)
    raised = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
    return tl.where(
        (power_of_two != 0) & (scale == scale), raised.to(tl.float32, bitcast=True), scale
    )
