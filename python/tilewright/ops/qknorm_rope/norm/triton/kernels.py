"""The Triton kernel of `rms_norm`. A program takes a row, and writes only in its second pass."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, tile, widen


@kernel
def normalise_rows(
    x,
    weight,
    residual,
    out,
    eps: tl.float32,
    weight_offset: tl.float32,
    width: tl.int32,
    x_row: tl.int64,
    x_column: tl.int64,
    weight_column: tl.int64,
    residual_row: tl.int64,
    residual_column: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    if ALIGNED:
        width = multiple_of(width, 8)
    row = (tl.program_id(0) + tl.arange(0, 1)).to(tl.int64)
    x, weight, out = x + row * x_row, weight + row * 0, out + row * out_row
    if residual is not None:
        residual += row * residual_row

    squares = tl.zeros([1, COLUMNS], tl.float32)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = (columns < width)[None, :]
        values = widen(_load_sum(x, x_column, residual, residual_column, columns, inside, ALIGNED))
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, axis=1) / width + eps)[:, None]

    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        inside = (columns < width)[None, :]
        sums = _load_sum(x, x_column, residual, residual_column, columns, inside, ALIGNED)
        weights = widen(tl.load(tile(weight, columns, weight_column, ALIGNED), inside, 0.0))
        if residual is not None:
            tl.store(tile(residual, columns, residual_column, ALIGNED), sums, inside)
        result = round_to(widen(sums) * scale * (weights + weight_offset), sums.dtype)
        tl.store(tile(out, columns, out_column, ALIGNED), result, inside)


@triton.jit
def _load_sum(x, x_column, residual, residual_column, columns, inside, ALIGNED: tl.constexpr):
    values = tl.load(tile(x, columns, x_column, ALIGNED), inside, 0.0)
    if residual is not None:
        others = tl.load(tile(residual, columns, residual_column, ALIGNED), inside, 0.0)
        values = round_to(widen(values) + widen(others), values.dtype)
    return values
