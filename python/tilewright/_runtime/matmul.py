"""An exact integer matmul for the `torch` back ends. Few devices multiply integers, or fp64."""

import torch
from torch import Tensor


def integer_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` of bytes, which even tf32 and bf16 hold, rounded once to `dtype`."""
    # A sum of this many products stays within 2^24, where fp32 holds every integer.
    exact_k = 256 if torch.uint8 in (a.dtype, b.dtype) else 1024
    if a.shape[-1] <= exact_k:
        return (a.float() @ b.float()).to(dtype)
    runs = zip(a.split(exact_k, -1), b.split(exact_k, -2), strict=True)
    parts = ((left.float() @ right.float()).long() for left, right in runs)
    return sum(parts, start=next(parts)).to(dtype)
