"""What multi-LoRA computes, in fp64. Nothing is rounded and nothing is written in place.

`ids` holds each token's adapter; any value that names no slot is the base model.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def shrink(
    x: Tensor,
    a: Sequence[Tensor],
    ids: Tensor,
    scale: float | Tensor = 1.0,
    ranks: Tensor | None = None,
) -> Tensor:
    """hidden[s, t] = scale * a[s][id] @ x[t], and zero for the base model and past a true rank."""
    hidden = x.new_zeros((len(a), len(x), a[0].shape[-2]), dtype=torch.float64)
    for adapter, rows in _adapters(ids, slots=len(a[0])):
        factor = scale[adapter].double() if isinstance(scale, Tensor) else scale
        for s, weights in enumerate(a):
            rank = _true_rank(ranks, s, adapter)
            hidden[s, rows, :rank] = factor * x[rows].double() @ _matrix(weights, adapter)[:rank].T
    return hidden


def expand(
    hidden: Tensor,
    b: Sequence[Tensor],
    y: Tensor,
    ids: Tensor,
    offset: int = 0,
    accumulate: bool = True,
    ranks: Tensor | None = None,
) -> Tensor:
    """y with b[s][id] @ hidden[s, t] added to, or put in place of, slice s of row t."""
    out = y.to(torch.float64, copy=True)
    for adapter, rows in _adapters(ids, slots=len(b[0])):
        start = offset
        for s, weights in enumerate(b):
            rank = _true_rank(ranks, s, adapter)
            delta = hidden[s, rows, :rank].double() @ _matrix(weights, adapter)[:, :rank].T
            columns = slice(start, start + weights.shape[-2])
            out[rows, columns] = out[rows, columns] + delta if accumulate else delta
            start = columns.stop
    return out


def apply(
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    y: Tensor,
    ids: Tensor,
    scale: float | Tensor = 1.0,
    offset: int = 0,
    ranks: Tensor | None = None,
) -> Tensor:
    """y with scale * b[s][id] @ a[s][id] @ x[t] added to slice s of row t."""
    return expand(shrink(x, a, ids, scale, ranks), b, y, ids, offset, True, ranks)


def _adapters(ids: Tensor, slots: int) -> Iterator[tuple[int, Tensor]]:
    """Each adapter in use, with its rows."""
    rows: dict[int, list[int]] = {}
    for row, adapter in enumerate(ids.tolist()):
        if 0 <= adapter < slots:
            rows.setdefault(adapter, []).append(row)
    return ((adapter, torch.tensor(own, device=ids.device)) for adapter, own in rows.items())


def _true_rank(ranks: Tensor | None, s: int, adapter: int) -> int | None:
    """The end of a slice along the rank axis."""
    if ranks is None:
        return None
    return max(0, int(ranks[adapter] if ranks.dim() == 1 else ranks[s, adapter]))


def _matrix(weights: Tensor, adapter: int) -> Tensor:
    return (weights[adapter, 0] if weights.dim() == 4 else weights[adapter]).double()
