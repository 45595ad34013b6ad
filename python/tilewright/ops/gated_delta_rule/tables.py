"""How packed sequences are cut into chunks. A chunk never spans two sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

CHUNK = 64


class Tables(NamedTuple):
    """What a plan knows of N sequences of T tokens in all, as int32 tensors."""

    cu_seqlens: Tensor
    """[N + 1]: the tokens before each sequence."""

    order: Tensor
    """[N]: the sequences, longest first, and in their own order among equals."""

    chunk_offsets: Tensor
    """[N + 1]: the chunks before each sequence."""

    chunk_indices: Tensor
    """[max_chunks(T, N), 2]: each chunk's sequence and its place in it, then rows of -1."""


def max_chunks(tokens: int, sequences: int) -> int:
    return (tokens + (CHUNK - 1) * min(tokens, sequences)) // CHUNK


def tables_of(bounds: Tensor, tokens: int) -> Tables:
    """Of int32 `bounds`, which rise within [0, tokens]. Reads nothing back."""
    order = bounds.diff().argsort(descending=True, stable=True).int()
    return Tables(bounds, order, *cut(bounds, tokens))


def cut(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """The chunk offsets and indices of `bounds`, which lie in [0, tokens]. Reads nothing back."""
    sequences = len(bounds) - 1
    counts = (bounds.diff().clamp_min(0) + (CHUNK - 1)) // CHUNK
    offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    chunks = torch.arange(max_chunks(tokens, sequences), device=bounds.device)
    owners = torch.searchsorted(offsets, chunks, right=True) - 1
    indices = torch.stack([owners, chunks - offsets[owners]], dim=1)
    return offsets.int(), indices.masked_fill(owners[:, None] == sequences, -1).int()
