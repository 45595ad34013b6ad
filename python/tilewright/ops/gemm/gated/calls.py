"""The arguments of `gated_activation` as back ends get them, in the registered op's order."""

from typing import NamedTuple

from torch import Tensor

GATES = ("silu", "gelu", "gelu_tanh")


class GatedCall(NamedTuple):
    x: Tensor
    out: Tensor
    activation: str
    live_rows: Tensor | None
