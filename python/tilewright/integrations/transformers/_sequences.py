"""The sequences of a call, as the delta net's ops take them. Each has a row of the pools."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright import GatedDeltaPlan
from tilewright.integrations._obstacles import in_a_graph


class Sequences(NamedTuple):
    """It has either `bounds` or a `plan`."""

    rows: Tensor
    falses: Tensor  # the `has_initial_state` of sequences that start here
    bounds: Tensor | None
    plan: GatedDeltaPlan | None


def within(bounds: Tensor) -> Sequences:
    return Sequences(*_rows(len(bounds) - 1, bounds.device), bounds, None)


def one_in_each_row(x: Tensor) -> Sequences:
    """Of `x` [B, T, ...]. Its shape says all, so the layers share one plan."""
    batch, length = x.shape[:2]
    if not _may_share(x):
        return within(torch.arange(0, batch * length + 1, length, device=x.device))
    return _planned(batch, length, x.device, _stream(x))


def rows_of(x: Tensor) -> Tensor:
    """The state indices of a step."""
    if not _may_share(x):
        return torch.arange(len(x), device=x.device)
    return _shared_rows(len(x), x.device, _stream(x))


def _may_share(x: Tensor) -> bool:
    """A graph would outlive what it is lent. Only CUDA's captures and streams are known to us."""
    return not in_a_graph(x) and (x.is_cuda or x.is_cpu)


def _stream(x: Tensor) -> object:
    """What one stream has made, another may not see yet."""
    return torch.cuda.current_stream(x.device) if x.is_cuda else None


@lru_cache(maxsize=16)
def _planned(batch: int, length: int, device: torch.device, stream: object) -> Sequences:
    plan = GatedDeltaPlan.build([row * length for row in range(batch + 1)], device)
    return Sequences(*_rows(batch, device), None, plan)


@lru_cache(maxsize=16)
def _shared_rows(batch: int, device: torch.device, stream: object) -> Tensor:
    return torch.arange(batch, device=device)


def _rows(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.arange(count, device=device), torch.zeros(count, dtype=torch.bool, device=device)
