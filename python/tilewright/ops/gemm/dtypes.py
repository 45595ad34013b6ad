"""Which dtypes go together."""

import itertools

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined
from tilewright._runtime.checks import HALF_DTYPES

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INT8_DTYPES = (torch.int8, torch.uint8)
_MAX_MAGNITUDE = {torch.int8: 128, torch.uint8: 255}
BYTE_DTYPES = (*FP8_DTYPES, *INT8_DTYPES)
OPERAND_DTYPES = (torch.float64, torch.float32, *HALF_DTYPES, *BYTE_DTYPES)

# Every pair of dtypes that a and b may have, and the default dtype of their product.
DEFAULT_OUTPUT: dict[tuple[torch.dtype, torch.dtype], torch.dtype] = {
    **{(wide, wide): wide for wide in (torch.float64, torch.float32, *HALF_DTYPES)},
    **{(half, byte): half for half in HALF_DTYPES for byte in BYTE_DTYPES},
    **{(byte, half): half for half in HALF_DTYPES for byte in BYTE_DTYPES},
    **dict.fromkeys(itertools.product(FP8_DTYPES, FP8_DTYPES), torch.bfloat16),
    **dict.fromkeys(itertools.product(INT8_DTYPES, INT8_DTYPES), torch.int32),
}


def accumulator(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    """The type of the accumulator, unless a config asks for fp16."""
    default = DEFAULT_OUTPUT[a, b]
    return torch.float32 if default in HALF_DTYPES else default


def require_no_overflow(a: Tensor, b: Tensor) -> None:
    """Raises `Declined` if a sum of integer products could leave int32."""
    if accumulator(a.dtype, b.dtype) == torch.int32:
        max_k = torch.iinfo(torch.int32).max // (_MAX_MAGNITUDE[a.dtype] * _MAX_MAGNITUDE[b.dtype])
        if a.shape[-1] > max_k:
            raise Declined(f"its int32 sums take K up to {max_k}, not {a.shape[-1]}")


def outputs(a: torch.dtype, b: torch.dtype) -> tuple[torch.dtype, ...]:
    acc = accumulator(a, b)
    if acc == torch.float64:
        return (acc,)
    return tuple(dict.fromkeys((acc, torch.float32, *HALF_DTYPES, *BYTE_DTYPES)))


def biases(a: torch.dtype, b: torch.dtype, out: torch.dtype) -> tuple[torch.dtype, ...]:
    """The output's dtype; beside a float one also fp32, or the dtype of a 16-bit operand."""
    if out in BYTE_DTYPES:  # too coarse for a bias
        return (torch.float32, *HALF_DTYPES)
    if out == torch.int32:
        return (out,)
    return (out, torch.float32, *(dtype for dtype in (a, b) if dtype in HALF_DTYPES))


def epilogue(out: torch.dtype) -> torch.dtype:
    """The type in which the epilogue scales, shifts and activates, before the one rounding."""
    return torch.float32 if out.itemsize < 4 else out
