"""The arguments that dense layers and experts have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, Checker

DTYPES = (*HALF_DTYPES, torch.float32)


def table(check: Checker, tensor: Tensor, length: int) -> None:
    check.tensor("plan", tensor, [length], [torch.int32])
    if not tensor.is_contiguous():
        check.wrong_value("plan", "a contiguous table", f"stride {tensor.stride(0)}")


def room_in_y(check: Checker, y: Tensor, b: Sequence[Tensor], offset: int) -> None:
    check.integer("offset", offset, min=0)
    end = offset + sum(weights.shape[-2] for weights in b)
    if y.shape[-1] < end:
        expected = f"at least {end} columns wide (offset plus the widths of b)"
        check.wrong_value("y", expected, y.shape[-1])


def scale(check: Checker, number: float, per_slot: Tensor | None, max_loras: int) -> None:
    check.number("scale", number)
    if per_slot is not None:
        check.tensor("scale", per_slot, [max_loras], [torch.float32])


def ranks(check: Checker, tensor: Tensor | None, slices: int, max_loras: int) -> None:
    if tensor is not None:
        per_slice = isinstance(tensor, Tensor) and tensor.dim() == 2
        shape = [slices, max_loras] if per_slice else [max_loras]
        check.tensor("ranks", tensor, shape, [torch.int32])
