"""Rows as tensor cores need them: contiguous, and starting and ending on 16 bytes."""

import torch
from torch import Tensor

from tilewright._runtime.backend import in_vectors


def is_aligned(rows: Tensor) -> bool:
    return in_vectors([rows], 16 // rows.itemsize) and 0 not in rows.stride()


def aligned(rows: Tensor) -> Tensor:
    return rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)
