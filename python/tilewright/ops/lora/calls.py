"""The arguments of the LoRA ops as back ends get them, in the order of the registered ops.

Weights are [L, R, K] and [L, N, R], or have an axis of one after L: index their strides from the
end. `table`, `max_loras` and `max_tokens` are the plan's. `tokens` is the call's, and by the time
that it runs the table may hold more or fewer. `scales`, when given, holds a scale per adapter and
stands in for `scale`. If `packed`, `a` holds one tensor [L, S * R, K], in which an adapter's slice
s starts at s times its true rank.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Update(NamedTuple):
    ids: Tensor
    table: Tensor
    max_loras: int
    max_tokens: int


class Shrink(NamedTuple):
    x: Tensor
    a: Sequence[Tensor]
    hidden: Tensor
    table: Tensor
    max_loras: int
    max_tokens: int
    tokens: int
    scale: float
    scales: Tensor | None
    ranks: Tensor | None
    packed: bool = False


class Expand(NamedTuple):
    hidden: Tensor
    b: Sequence[Tensor]
    y: Tensor
    table: Tensor
    max_loras: int
    max_tokens: int
    tokens: int
    offset: int
    accumulate: bool
    ranks: Tensor | None


class Apply(NamedTuple):
    x: Tensor
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    y: Tensor
    table: Tensor
    max_loras: int
    max_tokens: int
    tokens: int
    scale: float
    scales: Tensor | None
    offset: int
    ranks: Tensor | None
    packed: bool = False


def slices_and_rank(call: Shrink | Expand | Apply) -> tuple[int, int]:
    """S and R."""
    if isinstance(call, Shrink):
        return call.hidden.shape[0], call.hidden.shape[2]
    return len(call.b), call.b[0].shape[-1]
