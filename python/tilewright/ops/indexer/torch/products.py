"""Matrix products that mean the same on every device, and under autocast."""

import torch
from torch import Tensor

# A sum of this many products of int8 values stays within 2^24, where fp32 holds every integer.
_EXACT_DEPTH = 1024


def float_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32. TF32 loses nothing of bf16 or int8 values, and `out` keeps autocast away."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=torch.float32)
    return torch.mm(a.float(), b.float(), out=out)


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """The exact product of int8 values, rounded once to fp32. Few devices multiply integers."""
    if a.shape[1] <= _EXACT_DEPTH:
        return float_product(a, b)
    total = a.new_zeros((a.shape[0], b.shape[1]), dtype=torch.int32)
    for left, right in zip(a.split(_EXACT_DEPTH, dim=1), b.split(_EXACT_DEPTH), strict=True):
        total += float_product(left, right).int()
    return total.float()
