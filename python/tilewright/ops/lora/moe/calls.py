"""The arguments of the experts' ops as back ends get them, in the order of the registered ops.

A pair is a token with one of its experts, and has the number `token * top_k + choice`. A group is
an adapter with one expert, and has the number `adapter * num_experts + expert`. The table is that
of lora/table.py, with pairs for tokens and groups for adapters. Less of it is promised:

- Only the first list of tiles is kept, and its tiles may have any size. Of the header, only their
  count and the update's pairs mean anything. A record's last field does not, nor do the places in
  `order` that no tile names.
- A group's pairs come in any order. A pair's bits do not depend on its place in a tile.

A call may have other tokens than the update. So a kernel walks all of the table's tiles, however
many its grid was made for, and leaves out the pairs that its call lacks.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilewright.ops.lora import calls as dense
from tilewright.ops.lora.table import Layout


class Update(NamedTuple):
    ids: Tensor
    topk_ids: Tensor
    table: Tensor
    max_loras: int
    num_experts: int
    max_tokens: int
    top_k: int
    expert_map: Tensor | None
    adapter_enabled: Tensor | None

    @property
    def pairs(self) -> int:
        return min(self.ids.shape[0], self.topk_ids.shape[0]) * self.top_k


class Apply(NamedTuple):
    x: Tensor
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    y: Tensor
    table: Tensor
    max_loras: int
    num_experts: int
    max_tokens: int
    top_k: int
    tokens: int
    scale: float
    scales: Tensor | None
    offset: int
    topk_weights: Tensor | None
    ranks: Tensor | None
    accumulate: bool

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    def writes_nothing(self) -> bool:
        if self.accumulate and self.a[0].numel() == 0:
            return True
        return 0 in (self.pairs, self.max_loras, self.num_experts, sum(b.shape[2] for b in self.b))

    def per_pair(self) -> Tensor:
        """x as [T, top_k, K]."""
        return self.x if self.x.dim() == 3 else self.x[:, None].expand(-1, self.top_k, -1)

    def per_expert(self, weights: Tensor) -> Tensor:
        return weights.expand(-1, self.num_experts, -1, -1)

    def outputs(self) -> Sequence[Tensor]:
        """The slices of y."""
        widths = [b.shape[2] for b in self.b]
        return self.y.narrow(2, self.offset, sum(widths)).split(widths, dim=2)


def layout_of(call: Update | Apply) -> Layout:
    return Layout(call.max_loras * call.num_experts, call.max_tokens * call.top_k)


def sort_of(call: Update) -> dense.Update:
    """The dense update that sorts the pairs, once their groups are in the table's `ids`."""
    layout = layout_of(call)
    return dense.Update(call.table.narrow(0, layout.ids, call.pairs), call.table, *layout)
