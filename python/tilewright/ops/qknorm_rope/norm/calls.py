"""The arguments of `rms_norm` as back ends get them, in the registered op's order."""

from typing import NamedTuple

from torch import Tensor


class NormCall(NamedTuple):
    x: Tensor
    weight: Tensor
    residual: Tensor | None
    out: Tensor
    eps: float
    weight_offset: float
