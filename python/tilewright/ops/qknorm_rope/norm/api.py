"""The RMS norm. docs/rms_norm.md states its roundings."""

from typing import TYPE_CHECKING

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker, nonzero_eps
from tilewright._runtime.dispatch import Op
from tilewright.ops.qknorm_rope.norm import cuda, validate
from tilewright.ops.qknorm_rope.norm import torch as pytorch
from tilewright.ops.qknorm_rope.norm.calls import NormCall

if TYPE_CHECKING:
    from tilewright.ops.qknorm_rope.norm.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.qknorm_rope.norm.triton.launch")

RMS_NORM = Op(
    "rms_norm",
    NormCall,
    "Tensor x, Tensor weight, Tensor(a!)? residual, Tensor(b!) out, float eps, float weight_offset",
    family="qknorm_rope",
    backends={"cuda": cuda.rms_norm, "triton": triton.rms_norm, "torch": pytorch.rms_norm},
    validate=validate.rms_norm,
)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x * rsqrt(mean(x * x) + eps) * (weight + weight_offset)` for each row of a 16-bit [T, H].

    With `residual`, first `residual += x`, in place, and that rounded sum is normalised instead.
    `out` may be `x`.
    """
    if out is None:
        validate.rows(Checker(RMS_NORM.name), x)
        out = x.new_empty(x.shape)
    RMS_NORM(NormCall(x, weight, residual, out, nonzero_eps(eps), weight_offset), backend)
    return out
