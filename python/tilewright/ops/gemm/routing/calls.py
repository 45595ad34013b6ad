"""The arguments of the routing ops as back ends get them, in the registered ops' order."""

from typing import NamedTuple

from torch import Tensor


class SortCall(NamedTuple):
    topk_ids: Tensor
    offsets: Tensor
    gather: Tensor
    places: Tensor
    expert_map: Tensor | None


class CombineCall(NamedTuple):
    parts: Tensor
    places: Tensor
    out: Tensor
    weights: Tensor | None
