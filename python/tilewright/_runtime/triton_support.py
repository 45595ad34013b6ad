"""What all Triton back ends share. Importing it imports Triton, so only they do.

Under TRITON_INTERPRET=1 kernels run on CPU tensors. The interpreter keeps bf16 as raw integers, so
it neither multiplies nor rounds it as a GPU does: kernels go through `widen`, `round_to` and `dot`,
which are the plain operations on a GPU and make up for that in the interpreter.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from tilewright._runtime.backend import Call, Declined, Launch, in_vectors

INTERPRETING = bool(triton.knobs.runtime.interpret)
_EMULATE = tl.constexpr(INTERPRETING)
_MAX_COUNT = 2**31 - 2**16  # kernels round counts up in 32 bits

if INTERPRETING:
    from tilewright._runtime.triton_interpreter import keep_masks_boolean

    keep_masks_boolean()


def require_triton(device: torch.device) -> None:
    """Decline a device that Triton kernels cannot run on."""
    if device.type == "cpu" and INTERPRETING:
        return
    if device.type != "cuda":
        raise Declined(f"it needs a GPU or TRITON_INTERPRET=1, and the tensors are on {device}")
    if not torch.version.hip and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        raise Declined(
            f"it needs sm_80 or later, and {device} is sm_{capability[0]}{capability[1]}"
        )


def require_e4m3(device: torch.device) -> None:
    """Decline a GPU for which Triton compiles no float8_e4m3fn."""
    on_nvidia = device.type == "cuda" and not torch.version.hip
    if on_nvidia and torch.cuda.get_device_capability(device) < (8, 9):
        raise Declined(f"float8_e4m3fn needs sm_89 or later, and {device} is older")


def on_device(device: torch.device, launch: Launch[Call]) -> Launch[Call]:
    """Triton launches on the current device: make that `device` for the length of a launch."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return launch

    def guarded(call: Call) -> None:
        with torch.cuda.device(device):
            launch(call)

    return guarded


def grid(programs: int, *counts: int) -> tuple[int]:
    """One axis, which holds far more programs than the others. `counts` must fit 32 bits too."""
    if (largest := max([programs, *counts])) > _MAX_COUNT:
        raise Declined(f"it counts in 32 bits, and needs {largest}")
    return (programs,)


def have_aligned_rows(*tensors: torch.Tensor) -> bool:
    """What ALIGNED promises: a unit stride along rows that start and end on 16 bytes."""
    return all(in_vectors([x], 16 // x.itemsize) for x in tensors)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with one compiled variant per set of dtypes and constexprs.

    Triton would also compile anew for each argument that is 1, a multiple of 16 or an aligned
    pointer. Instead, annotate integers as `tl.int32` or `tl.int64`, and state what a constexpr
    promises with `multiple_of` and `aligned`.
    """
    parameters = inspect.signature(function).parameters.values()
    run_time = [p.name for p in parameters if p.annotation is not tl.constexpr]
    return triton.jit(function, do_not_specialize=run_time)


@triton.jit
def multiple_of(value: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    """`value`, which is a multiple of `factor`, in a form that lets the compiler know."""
    return value // factor * factor


@triton.jit
def aligned(pointers: tl.tensor, promised: tl.constexpr) -> tl.tensor:
    """A vector of pointers, each a multiple of 16 bytes if `promised`."""
    if promised:
        # A hint on a function's own argument is dropped, so the casts make a new value to carry it.
        # They go by a type that no tensor of ours has: Triton 3.8 folds a detour by integers away.
        pointers = tl.multiple_of(pointers.to(tl.pointer_type(tl.int1)).to(pointers.dtype), 16)
    return pointers


@triton.jit
def tile(rows: tl.tensor, columns: tl.tensor, step: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """A matrix of pointers, from pointers to the start of each row and the columns' stride."""
    if not ALIGNED:
        columns = columns.to(tl.int64) * step
    return aligned(rows, ALIGNED)[:, None] + columns[None, :]


@triton.jit
def _decode_fp8(value: tl.tensor) -> tl.tensor:
    """The interpreter's own conversion knows no NaN or infinity, and garbles subnormals."""
    bits = value.to(tl.uint8, bitcast=True).to(tl.uint16)
    if value.dtype == tl.float8e5:
        decoded = (bits << 8).to(tl.float16, bitcast=True)
    else:
        bits = ((bits & 0x80) << 8) | tl.where((bits & 0x7F) == 0x7F, 0x7FFF, (bits & 0x7F) << 7)
        decoded = bits.to(tl.uint16).to(tl.float16, bitcast=True) * 256  # biases of 7 and 15
    return decoded


@triton.jit
def widen(value: tl.tensor) -> tl.tensor:
    """`value` as fp32."""
    if _EMULATE and value.dtype.is_fp8():
        value = _decode_fp8(value)
    if _EMULATE and value.dtype == tl.bfloat16:
        value = (value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return value.to(tl.float32)


@triton.jit
def round_to(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """An fp32 `value` in `dtype`, rounded to nearest, ties to even."""
    if _EMULATE and dtype == tl.bfloat16:
        bits = value.to(tl.uint32, bitcast=True)
        bits = tl.where(value == value, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        value = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return value.to(dtype)


@triton.jit
def fp8_code(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The byte of the finite fp8 number nearest to an fp32 `value`, with ties to even, or of NaN.

    Triton's own cast needs sm_89 or later, and the interpreter's rounds otherwise.
    """
    fraction: tl.constexpr = dtype.fp_mantissa_width
    cut: tl.constexpr = 23 - fraction
    least_normal: tl.constexpr = 2.0 ** (1 - dtype.exponent_bias)
    size = tl.minimum(tl.abs(value), 448.0 if fraction == 3 else 57344.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = (bits + ((1 << (cut - 1)) - 1) + ((bits >> cut) & 1)) >> cut
    normal -= (127 - dtype.exponent_bias) << fraction
    # Beside this power of two, fp32 has the steps of subnormal codes: the sum does the rounding.
    subnormal = (size + least_normal * 2**cut).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(value == value, tl.where(size < least_normal, subnormal, normal), 0x7F)
    return (code | ((value.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`acc + left @ right`, accumulated in fp32."""
    if _EMULATE and (left.dtype == tl.bfloat16 or left.dtype.is_fp8()):
        left, right = widen(left), widen(right)
    return tl.dot(left, right, acc)
