"""Rows as tensor cores need them: contiguous, and starting and ending on 16 bytes."""

import torch
from torch import Tensor


def is_aligned(rows: Tensor) -> bool:
    *apart, step = rows.stride()
    is_ragged = any(count * rows.itemsize % 16 for count in (rows.shape[-1], *apart))
    return step == 1 and all(apart) and not (is_ragged or rows.data_ptr() % 16)


def aligned(rows: Tensor) -> Tensor:
    return rows if is_aligned(rows) else rows.clone(memory_format=torch.contiguous_format)
