"""An exact integer matmul for the `torch` back ends. Few devices multiply integers, or fp64."""

import torch
from torch import Tensor

# Products of two bytes are under 2^16, so fp32 holds any sum of this many exactly.
_EXACT_K = 256


def integer_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` of bytes, which even tf32 and bf16 hold, rounded once to `dtype`."""
    if a.shape[-1] <= _EXACT_K:
        return (a.float() @ b.float()).to(dtype)
    runs = zip(a.split(_EXACT_K, -1), b.split(_EXACT_K, -2), strict=True)
    parts = ((left.float() @ right.float()).long() for left, right in runs)
    return sum(parts, start=next(parts)).to(dtype)
