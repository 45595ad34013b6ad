"""The Triton kernels of GEMM.

A program of `multiply` accumulates one BLOCK_M x BLOCK_N tile of one matrix over one part of K.
With one part it applies the epilogue and writes the result. With more (split-K) it is given a plain
epilogue and a buffer of partial sums as `out`, which `add_parts` adds in order, with no atomics.

The grid has one axis, which holds 2^31 - 1 programs where the others hold 65,535. Tiles go down
bands of _BAND tile rows, so that programs that run together share a and b through the L2 cache.

`x_axis` is the stride of x along that axis. The epilogue's options are run-time flags and not
constexprs, so that they share one compiled variant; a tensor whose flag is 0 is never read.
Block scales are the mainloop's, and their flags are 0.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.triton.matrices import load, store
from tilewright.ops.gemm.triton.numeric import activate, convert, mma, round_result, scaled_mma

_BAND = tl.constexpr(8)
_SCALE_BLOCK = tl.constexpr(BLOCK)


@kernel
def multiply(
    a,
    b,
    out,
    c,
    scale_a,
    scale_b,
    bias,
    alpha: tl.float64,
    beta: tl.float64,
    m: tl.int32,
    n: tl.int32,
    out_batch: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    has_c: tl.int32,
    c_batch: tl.int64,
    c_row: tl.int64,
    c_column: tl.int64,
    has_scale_a: tl.int32,
    scale_a_row: tl.int64,
    has_scale_b: tl.int32,
    scale_b_column: tl.int64,
    has_bias: tl.int32,
    bias_column: tl.int64,
    activation: tl.int32,
    OUT_LAYOUT: tl.constexpr,
    parts: tl.int32,
    k: tl.int32,
    a_batch: tl.int64,
    a_row: tl.int64,
    a_column: tl.int64,
    b_batch: tl.int64,
    b_row: tl.int64,
    b_column: tl.int64,
    scale_a_step: tl.int64,
    scale_b_step: tl.int64,
    A_LAYOUT: tl.constexpr,
    B_LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACC: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK_SCALES: tl.constexpr,
):
    """Fill `out` [batch * parts, m, n]."""
    matrix, rows, columns = _find_tile(m, n, BLOCK_M, BLOCK_N)
    batch, part = matrix // parts, matrix % parts
    steps = tl.cdiv(k, BLOCK_K)
    first, last = (part * steps // parts).to(tl.int32), ((part + 1) * steps // parts).to(tl.int32)

    a += batch * a_batch
    b += batch * b_batch
    ks = tl.arange(0, BLOCK_K)
    acc = tl.zeros([BLOCK_M, BLOCK_N], ACC)
    for step in range(first, last):
        done = tl.cast(step, tl.int64) * BLOCK_K
        rest = k - step * BLOCK_K
        left = load((a + done * a_column, m, rest, a_row, a_column), rows, ks, A_LAYOUT)
        right = load((b + done * b_row, rest, n, b_row, b_column), ks, columns, B_LAYOUT)
        if BLOCK_SCALES:
            of_a = (scale_a + done // _SCALE_BLOCK * scale_a_step, 1, scale_a_row)
            of_b = (scale_b + done // _SCALE_BLOCK * scale_b_step, 1, scale_b_column)
            acc = scaled_mma(
                left,
                right,
                acc,
                _load_vector(of_a, rows, m, 0.0),
                _load_vector(of_b, columns // _SCALE_BLOCK, tl.cdiv(n, _SCALE_BLOCK), 0.0),
            )
        else:
            acc = mma(left, right, acc, TF32)

    _epilogue(
        acc,
        rows,
        columns,
        (out + matrix * out_batch, m, n, out_row, out_column),
        (c + matrix * c_batch, m, n, c_row, c_column),
        (alpha, beta, has_c, activation),
        (scale_a, has_scale_a, scale_a_row),
        (scale_b, has_scale_b, scale_b_column),
        (bias, has_bias, bias_column),
        OUT_LAYOUT,
    )


@kernel
def add_parts(
    partials,
    out,
    c,
    scale_a,
    scale_b,
    bias,
    alpha: tl.float64,
    beta: tl.float64,
    m: tl.int32,
    n: tl.int32,
    out_batch: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    has_c: tl.int32,
    c_batch: tl.int64,
    c_row: tl.int64,
    c_column: tl.int64,
    has_scale_a: tl.int32,
    scale_a_row: tl.int64,
    has_scale_b: tl.int32,
    scale_b_column: tl.int64,
    has_bias: tl.int32,
    bias_column: tl.int64,
    activation: tl.int32,
    OUT_LAYOUT: tl.constexpr,
    parts: tl.int32,
    PARTIALS_LAYOUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Fill `out` [batch, m, n] from the compact `partials` [batch * parts, m, n]."""
    batch, rows, columns = _find_tile(m, n, BLOCK_M, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], partials.dtype.element_ty)
    for part in range(parts):
        start = partials + (batch * parts + part) * m * n
        acc += load((start, m, n, n, 1), rows, columns, PARTIALS_LAYOUT)

    _epilogue(
        acc,
        rows,
        columns,
        (out + batch * out_batch, m, n, out_row, out_column),
        (c + batch * c_batch, m, n, c_row, c_column),
        (alpha, beta, has_c, activation),
        (scale_a, has_scale_a, scale_a_row),
        (scale_b, has_scale_b, scale_b_column),
        (bias, has_bias, bias_column),
        OUT_LAYOUT,
    )


@triton.jit
def _find_tile(m, n, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """This program's matrix of the output, and its rows and columns there."""
    down, across = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    matrix, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    top = tile // across // _BAND * _BAND
    height, place = tl.minimum(down - top, _BAND), tile - top * across
    rows = (top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns = place // height * BLOCK_N + tl.arange(0, BLOCK_N)
    return matrix.to(tl.int64), rows, columns


@triton.jit
def _epilogue(acc, rows, columns, out, c, options, scale_a, scale_b, bias, LAYOUT: tl.constexpr):
    """Apply the epilogue to an accumulator, and store it."""
    m, n = out[1], out[2]
    dtype: tl.constexpr = out[0].dtype.element_ty
    wide: tl.constexpr = tl.float32 if dtype.primitive_bitwidth < 32 else dtype
    value = acc.to(wide) * tl.full([], options[0], wide)
    if wide != tl.int32:
        value *= _load_vector(scale_a, rows, m, 1.0)[:, None]
        value *= _load_vector(scale_b, columns, n, 1.0)[None, :]
    if options[2] != 0:
        value += tl.full([], options[1], wide) * convert(load(c, rows, columns, LAYOUT), wide)
    if bias[1] != 0:
        value += convert(_load_vector(bias, columns, n, 0.0), wide)[None, :]
    if wide != tl.int32:
        value = activate(value, options[3])
    store(out, rows, columns, round_result(value, dtype), LAYOUT)


@triton.jit
def _load_vector(vector, indices, size, absent: tl.constexpr):
    start, present, stride = vector
    return tl.load(start + indices.to(tl.int64) * stride, (indices < size) & (present != 0), absent)
