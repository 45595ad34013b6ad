"""The arguments of `moe_experts` as back ends get them, in the registered op's order."""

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
