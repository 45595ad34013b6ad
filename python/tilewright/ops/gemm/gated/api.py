"""The gated activation. docs/experts.md states its roundings."""

from typing import TYPE_CHECKING

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.gated import cuda, validate
from tilewright.ops.gemm.gated import torch as pytorch
from tilewright.ops.gemm.gated.calls import GatedCall

if TYPE_CHECKING:
    from tilewright.ops.gemm.gated.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.gated.triton.launch")

GATED_ACTIVATION = Op(
    "gated_activation",
    GatedCall,
    "Tensor x, Tensor(a!) out, str activation, Tensor? live_rows",
    family="gemm",
    backends={
        "cuda": cuda.gated_activation,
        "triton": triton.gated_activation,
        "torch": pytorch.gated_activation,
    },
    validate=validate.gated_activation,
)


def gated_activation(
    x: Tensor,
    activation: str = "silu",
    *,
    live_rows: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(x[:, :K]) * x[:, K:]`, for a 16-bit `x` of [M, 2 K].

    `activation` is "silu", "gelu" or "gelu_tanh". With `live_rows`, a count on the device, only
    that many rows are read and written. A new `out` has zeros in the others.
    """
    if out is None:
        width = validate.result_width(Checker(GATED_ACTIVATION.name), x, activation)
        out = (x.new_empty if live_rows is None else x.new_zeros)(x.shape[0], width)
    GATED_ACTIVATION(GatedCall(x, out, activation, live_rows), backend)
    return out
