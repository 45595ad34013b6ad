"""The arithmetic of the Triton GEMM: one MMA for each pair of types, and activations."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import fp8_code, round_to, widen
from tilewright.ops.gemm.calls import ACTIVATIONS

FP8_RUN = 128  # products that Hopper's short accumulator may hold before they move to fp32

_INTERPRETING = tl.constexpr(bool(triton.knobs.runtime.interpret))
_FP8_RUN = tl.constexpr(FP8_RUN)
_WHOLE_STEPS = tl.constexpr(1.5 * 2**23)  # a sum with it rounds, and ends in the integer's bits
_RELU = tl.constexpr(ACTIVATIONS.index("relu"))
_GELU = tl.constexpr(ACTIVATIONS.index("gelu"))
_SILU = tl.constexpr(ACTIVATIONS.index("silu"))


@triton.jit
def mma(left, right, acc, TF32: tl.constexpr):
    """`acc + left @ right`, in the type of `acc`."""
    if left.dtype == tl.int8 and right.dtype == tl.int8:
        acc = tl.dot(left, right, acc, out_dtype=tl.int32)
    elif acc.dtype == tl.int32:
        # Triton multiplies no uint8. fp16 holds any byte, and fp32 any sum of 256 such products.
        tl.static_assert(left.shape[1] <= 256)
        acc += tl.dot(left.to(tl.float16), right.to(tl.float16)).to(tl.int32)
    elif left.dtype == tl.float64:
        acc = tl.dot(left, right, acc, "ieee", out_dtype=tl.float64)
    elif left.dtype == tl.float32:
        acc = tl.dot(left, right, acc, "tf32" if TF32 else "ieee")
    elif _INTERPRETING:
        acc = tl.dot(convert(left, tl.float32), convert(right, tl.float32), acc)
    elif left.dtype.is_fp8() and right.dtype.is_fp8():
        acc = tl.dot(left, right, acc, max_num_imprecise_acc=min(left.shape[1], _FP8_RUN))
    elif left.dtype.primitive_bitwidth == 8:
        acc = tl.dot(convert(left, right.dtype), right, acc)
    else:
        acc = tl.dot(left, convert(right, left.dtype), acc)
    return acc


@triton.jit
def scaled_mma(left, right, acc, row_scales, column_scales):
    """The same for fp8 operands, whose product is scaled first."""
    part = mma(left, right, tl.zeros_like(acc), False)
    return tl.fma(part, row_scales[:, None] * column_scales[None, :], acc)


@triton.jit
def convert(value, dtype: tl.constexpr):
    """`value` in `dtype`, rounded to nearest. Unless it has that type already, by way of fp32."""
    if value.dtype != dtype:
        value = round_to(widen(value), dtype)
    return value


@triton.jit
def round_result(value, dtype: tl.constexpr):
    """As `convert`, but 8 bits saturate, and as integers have 0 for NaN."""
    if dtype.is_fp8():
        value = fp8_code(value, dtype).to(dtype, bitcast=True)
    elif dtype.primitive_bitwidth == 8:
        lowest: tl.constexpr = -128.0 if dtype.is_int_signed() else 0.0
        value = tl.minimum(tl.maximum(tl.where(value == value, value, 0.0), lowest), lowest + 255)
        value = (value + _WHOLE_STEPS).to(tl.int32, bitcast=True).to(dtype)
    else:
        value = convert(value, dtype)
    return value


@triton.jit
def activate(value, activation):
    if activation == _RELU:
        value = tl.where(value < 0, 0.0, value)
    elif activation == _GELU:
        value = 0.5 * value * (1 + tl.erf(value * 0.7071067811865476))
    elif activation == _SILU:
        value = value / (1 + tl.exp(-value))
    return value
