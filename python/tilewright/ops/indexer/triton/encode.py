"""What the prolog does to a tile of queries or keys, [tokens, WIDTH], without leaving the SM.

WIDTH is the head size padded to a power of two, and the padding holds zeros. Kernels that use these
functions turn off fused multiply-adds, which would skip the rounding of a code's product.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import INTERPRETING, dot, fp8_code, round_to, tile, widen
from tilewright.ops.indexer.calls import LARGEST_FP8, LEAST_PEAK
from tilewright.ops.indexer.triton.rows import load_columns

_INTERPRETING = tl.constexpr(INTERPRETING)
_LARGEST_FP8, _LEAST_PEAK = tl.constexpr(LARGEST_FP8), tl.constexpr(LEAST_PEAK)
_MAX_CODE = tl.constexpr(127.0)
_MAX_SCALE = tl.constexpr(65504.0)
# Adding this rounds half to even, and leaves the whole number in the low bits. It runs at eight
# times the rate of a conversion.
_ROUNDER = tl.constexpr(1.5 * 2**23)


@triton.jit
def to_bf16(values):
    if values.dtype != tl.bfloat16:
        values = round_to(values, tl.bfloat16)
    return values


@triton.jit
def rotate(
    heads,
    angles,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    PAIRED: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """RoPE on the first ROPE columns of `heads`. `_turn` names the parts of `angles`.

    The result is fp32 with the PAIRED angles of the fp8 format, and otherwise bf16.
    """
    WIDTH: tl.constexpr = heads.shape[1]
    if PAIRED:
        heads = widen(heads)
    if ROPE > WIDTH // 2:
        heads = _turn(heads, angles, ROPE, NEOX, PAIRED, ALIGNED)
    elif ROPE > 0:
        turned, kept = _split_runs(heads, WIDTH // 2)
        turned = _turn(turned, angles, ROPE, NEOX, PAIRED, ALIGNED)
        heads = _join_runs(turned, kept, WIDTH // 2)
    return heads


@triton.jit
def mix(heads, transposed_hadamard):
    """`heads`, rounded to bf16, times a Hadamard matrix."""
    column = tl.arange(0, heads.shape[1])
    matrix = tl.load(tile(transposed_hadamard + column * heads.shape[1], column, 1, True))
    return dot(to_bf16(heads), matrix.T, tl.zeros(heads.shape, tl.float32))


@triton.jit
def to_int8(heads):
    """The codes of `heads`, rounded to bf16, and an fp16 scale for each row."""
    values = widen(to_bf16(heads))
    peak = _peak(values)
    gain = tl.div_rn(tl.full(peak.shape, _MAX_CODE, tl.float32), peak)
    scale = tl.div_rn(tl.full(peak.shape, 1.0, tl.float32), gain)
    codes = (values * gain[:, None] + _ROUNDER).to(tl.int32, bitcast=True)
    codes = tl.where(((gain > 0) & (gain < float("inf")))[:, None], codes, 0)
    return codes.to(tl.int8), tl.where(scale > _MAX_SCALE, _MAX_SCALE, scale).to(tl.float16)


@triton.jit
def to_fp8(heads, POWER_OF_TWO: tl.constexpr):
    """The e4m3 codes of `heads`, and an fp32 scale for each row."""
    peak = _peak(heads)
    peak = tl.where(peak < _LEAST_PEAK, _LEAST_PEAK, peak)
    scale = tl.div_rn(peak, tl.full(peak.shape, _LARGEST_FP8, tl.float32))
    if POWER_OF_TWO:
        raised = (scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000
        scale = tl.where(scale == scale, raised.to(tl.float32, bitcast=True), scale)
    values = heads * tl.div_rn(tl.full(peak.shape, 1.0, tl.float32), scale)[:, None]
    if _INTERPRETING:
        values = fp8_code(values, tl.float8e4nv)
    return values.to(tl.float8e4nv, bitcast=_INTERPRETING), scale


@triton.jit
def _peak(values):
    sizes = tl.abs(values).to(tl.int32, bitcast=True)  # as integers, so that NaN is the largest
    return tl.max(sizes, 1).to(tl.float32, bitcast=True)


@triton.jit
def _turn(
    heads,
    angles,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    PAIRED: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """With PAIRED, two values share an angle, and rows that are not `inside` a table get zeros."""
    cos_rows, sin_rows, cos_column, sin_column, inside = angles
    values = widen(heads)
    column = tl.arange(0, values.shape[1])
    if not PAIRED:
        cos = load_columns(cos_rows, column, cos_column, ROPE, ALIGNED)
        sin = load_columns(sin_rows, column, sin_column, ROPE, ALIGNED)
    else:
        pair = column % (ROPE // 2) if NEOX else column // 2
        wanted = inside[:, None] & (column < ROPE)[None, :]
        cos = tl.load(tile(cos_rows, pair, cos_column, ALIGNED), wanted, 0.0)
        sin = tl.load(tile(sin_rows, pair, sin_column, ALIGNED), wanted, 0.0)
    turned = values * widen(cos) + _partners(values, ROPE // 2 if NEOX else 1) * widen(sin)
    if values.shape[1] > ROPE:
        turned = tl.where((column < ROPE)[None, :], turned, values)
    return turned if PAIRED else to_bf16(turned)


@triton.jit
def _partners(values, GAP: tl.constexpr):
    """`(-second, first)` for each pair of columns GAP apart."""
    if GAP & (GAP - 1) == 0:  # in an MMA's layout, this only renames a thread's registers
        first, second = _split_runs(values, GAP)
        partners = _join_runs(-second, first, GAP)
    else:
        column = tl.arange(0, values.shape[1])[None, :]
        source = tl.where(column < GAP, column + GAP, column - GAP)
        partners = tl.gather(values, tl.broadcast_to(source, values.shape), 1)
        partners = tl.where(column < GAP, -partners, partners)
    return partners


@triton.jit
def _split_runs(values, RUN: tl.constexpr):
    """The even and the odd runs of RUN columns."""
    ROWS: tl.constexpr = values.shape[0]
    HALF: tl.constexpr = values.shape[1] // 2
    even, odd = values.reshape(ROWS, HALF // RUN, 2, RUN).permute(0, 1, 3, 2).split()
    return even.reshape(ROWS, HALF), odd.reshape(ROWS, HALF)


@triton.jit
def _join_runs(even, odd, RUN: tl.constexpr):
    """The inverse of `_split_runs`."""
    ROWS: tl.constexpr = even.shape[0]
    HALF: tl.constexpr = even.shape[1]
    runs = tl.join(even, odd).reshape(ROWS, HALF // RUN, RUN, 2)
    return runs.permute(0, 1, 3, 2).reshape(ROWS, 2 * HALF)
