"""The arguments of `moe_experts` as back ends get them, in the registered op's order."""

from enum import Enum, auto
from typing import NamedTuple

from torch import Tensor


class ExpertsCall(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    topk_ids: Tensor
    out: Tensor
    topk_weights: Tensor | None
    expert_map: Tensor | None
    scale_gate_up: Tensor | None
    scale_down: Tensor | None
    scale_x: Tensor | None
    activation: str
    power_of_two: bool


class Start(Enum):
    """What a layer's first step does. Only `cuda` has more than the first."""

    SORT = auto()
    SORT_AND_QUANTIZE = auto()
    SORT_AND_SPREAD = auto()


class DispatchCall(NamedTuple):
    """A sort, and the first product's rows, which are quantised if there are `scales`.

    With no `gather`, each token's row goes to each of its places.
    """

    topk_ids: Tensor
    offsets: Tensor
    gather: Tensor | None
    places: Tensor
    expert_map: Tensor | None
    x: Tensor
    codes: Tensor
    scales: Tensor | None
    power_of_two: bool
