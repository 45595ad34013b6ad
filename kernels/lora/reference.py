"""What multi-LoRA computes, in fp64. Nothing is rounded and nothing is written in place.

`ids` holds each token's adapter; any value that names no slot is the base model.
"""

from collections import Counter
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
    for adapter, rows, true_ranks in _adapters(ids, a, ranks):
        factor = scale[adapter].double() if isinstance(scale, Tensor) else scale
        for s, (weights, rank) in enumerate(zip(a, true_ranks, strict=True)):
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
    for adapter, rows, true_ranks in _adapters(ids, b, ranks):
        start = offset
        for s, (weights, rank) in enumerate(zip(b, true_ranks, strict=True)):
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


def bare(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The layer with no adapter."""
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


def linear(
    x: Tensor,
    weight: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    ids: Tensor,
    scale: float | Tensor = 1.0,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
) -> Tensor:
    """x @ weight.T + bias, with scale * b[s][id] @ a[s][id] @ x[t] added to slice s of row t."""
    return apply(x, a, b, bare(x, weight, bias), ids, scale, 0, ranks)


def _adapters(
    ids: Tensor, weights: Sequence[Tensor], ranks: Tensor | None
) -> Iterator[tuple[int, Tensor, list[int | None]]]:
    """Each adapter in use, with its rows and where its rank axis ends in each slice."""
    ends = None if ranks is None else ranks.clamp(min=0).expand(len(weights), -1).T.tolist()
    counts = sorted(Counter(ids.tolist()).items())
    groups = ids.argsort().split([count for _, count in counts])
    for (adapter, _), rows in zip(counts, groups, strict=False):
        if 0 <= adapter < len(weights[0]):
            yield adapter, rows, [None] * len(weights) if ends is None else ends[adapter]


def _matrix(weights: Tensor, adapter: int) -> Tensor:
    return (weights[adapter, 0] if weights.dim() == 4 else weights[adapter]).double()
