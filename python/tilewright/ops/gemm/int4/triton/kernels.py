"""The Triton kernel of W4A16. A program multiplies one slab by BLOCK_M rows, over all of K."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import (
    aligned,
    kernel,
    widen,
)
from tilewright.ops.gemm.int4 import layout
from tilewright.ops.gemm.triton.matrices import load, store
from tilewright.ops.gemm.triton.numeric import activate, convert, mma

_STEP, _SLAB = tl.constexpr(layout.STEP), tl.constexpr(layout.SLAB)
_CODE_BYTES = tl.constexpr(layout.CODE_BYTES)
_SYMMETRIC_ZERO = tl.constexpr(layout.SYMMETRIC_ZERO)


@kernel
def multiply_int4(
    a,
    records,
    order,
    out,
    bias,
    m: tl.int32,
    n: tl.int32,
    k: tl.int32,
    a_row: tl.int64,
    a_column: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    has_bias: tl.int32,
    bias_column: tl.int64,
    activation: tl.int32,
    A_LAYOUT: tl.constexpr,
    OUT_LAYOUT: tl.constexpr,
    GROUPS: tl.constexpr,
    HAS_ZEROS: tl.constexpr,
    BLOCK_M: tl.constexpr,
):
    down, slabs = tl.cdiv(m, BLOCK_M), tl.cdiv(n, _SLAB)
    slab = tl.program_id(0) // down
    rows = tl.program_id(0) % down * BLOCK_M + tl.arange(0, BLOCK_M)
    record_bytes: tl.constexpr = _CODE_BYTES + (3 if HAS_ZEROS else 2) * GROUPS * _SLAB
    acc = tl.zeros([BLOCK_M, _SLAB], tl.float32)
    for step in range(tl.cdiv(k, _STEP)):
        ks = step * _STEP + tl.arange(0, _STEP)
        if order is not None:
            ks = tl.load(order + ks, ks < k, k)
            ks = tl.where(ks < 0, k, ks)
        left = load((a, m, k, a_row, a_column), rows, ks, A_LAYOUT)
        record = records + (tl.cast(step, tl.int64) * slabs + slab) * record_bytes
        acc = mma(left, _dequantise(record, left.dtype, GROUPS, HAS_ZEROS), acc, False)

    columns = slab * _SLAB + tl.arange(0, _SLAB)
    if has_bias != 0:
        acc += widen(tl.load(bias + columns.to(tl.int64) * bias_column, columns < n))[None, :]
    result = convert(activate(acc, activation), out.dtype.element_ty)
    store((out, m, n, out_row, out_column), rows, columns, result, OUT_LAYOUT)


@triton.jit
def _dequantise(record, dtype: tl.constexpr, GROUPS: tl.constexpr, HAS_ZEROS: tl.constexpr):
    """A record's weights [STEP, SLAB]. layout.py has the axes."""
    pairs = tl.load(aligned(record, True) + tl.arange(0, _CODE_BYTES))
    codes = tl.join(pairs & 15, pairs >> 4).reshape(2, 4, 8, 4, 4, 2, 2, 2)
    codes = codes.permute(0, 4, 6, 3, 5, 1, 7, 2).reshape(GROUPS, _STEP // GROUPS, _SLAB)

    column = tl.arange(0, _SLAB)[None, None, :]
    places = column // 16 * 16 + column % 8 * 2 + column // 8 % 2
    places += tl.arange(0, GROUPS)[:, None, None] * _SLAB
    scales = tl.load((record + _CODE_BYTES).to(tl.pointer_type(dtype)) + places)
    zeros = _SYMMETRIC_ZERO
    if HAS_ZEROS:
        zeros = tl.load(record + _CODE_BYTES + 2 * GROUPS * _SLAB + places).to(tl.float32)
    return convert((codes.to(tl.float32) - zeros) * widen(scales), dtype).reshape(_STEP, _SLAB)
