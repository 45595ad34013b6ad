"""A model's own angles as a table for `qknorm_rope`, so that every kind of RoPE is served."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.integrations._obstacles import in_a_graph

Table = tuple[Tensor, Tensor]  # with a row for each token, and the positions that say so


class _Shared(NamedTuple):
    table: Table
    sin: Tensor
    state: tuple[int, ...]
    users: set[nn.Module]


class RopeTables:
    """The layers of one forward get the same `cos` and `sin`, and a table lives as long as they."""

    def __init__(self) -> None:
        self._by_cos = WeakIdKeyDictionary()

    def get(self, user: nn.Module, cos: Tensor, sin: Tensor, batch: int, length: int) -> Table:
        # An inference tensor has no version, so a change in place would not show.
        if in_a_graph(cos) or cos.is_inference() or sin.is_inference():
            return _build(cos, sin, batch, length)
        shared, state = self._by_cos.get(cos), (cos._version, sin._version, batch, length)
        # A user that returns is in another forward. A graph's replay may have written new angles.
        if shared is None or shared.sin is not sin or shared.state != state or user in shared.users:
            shared = self._by_cos[cos] = _Shared(_build(cos, sin, batch, length), sin, state, set())
        shared.users.add(user)
        return shared.table


def _build(cos: Tensor, sin: Tensor, batch: int, length: int) -> Table:
    pairs = cos.shape[-1] // 2  # transformers repeats each angle
    halves = [part[..., :pairs].expand(batch, length, pairs) for part in (cos, sin)]
    return torch.cat(halves, dim=2).flatten(0, 1), torch.arange(batch * length, device=cos.device)
