"""What GEMM must compute: in fp64, or in int64 for an int32 output."""

import math

import torch
from torch import Tensor

_ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: torch.where(x < 0, 0, x),
    "gelu": lambda x: x * (1 + torch.erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x / (1 + torch.exp(-x)),
}


def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    integer: bool = False,
) -> Tensor:
    """The result before its one rounding."""
    dtype, number = (torch.int64, int) if integer else (torch.float64, float)
    if scale_a is not None and scale_b is not None and _are_blocks(scale_a, scale_b, b):
        a = a.double() * scale_a.repeat_interleave(128, 1)
        b = (
            b.double()
            * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[-1]]
        )
        scale_a = scale_b = None
    # A GPU has no int64 product, and fp64 is exact for up to 2^37 products of bytes.
    d = number(alpha) * (a.double() @ b.double()).to(dtype)
    for scale in (scale_a, scale_b):
        if scale is not None:
            d = d * (scale.reshape(()) if scale.numel() == 1 else scale).to(dtype)
    if beta != 0:
        assert c is not None
        d = d + number(beta) * c.to(dtype)
    if bias is not None:
        d = d + bias.to(dtype)
    return _ACTIVATIONS[activation](d)


def _are_blocks(scale_a: Tensor, scale_b: Tensor, b: Tensor) -> bool:
    if scale_a.dim() != 2 or scale_b.dim() != 2:
        return False
    return scale_a.shape[1] != 1 or scale_b.shape[1] not in (1, b.shape[-1])


def saturate(d: Tensor, dtype: torch.dtype) -> Tensor:
    """Within the finite values of an 8-bit type. Integers have 0 for NaN."""
    if dtype.is_floating_point:
        return d.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return torch.where(d.isnan(), 0, d).clamp(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
