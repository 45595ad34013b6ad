"""The arguments of `quantize_fp8` as back ends get them, in the registered op's order."""

from typing import NamedTuple

import torch
from torch import Tensor

LARGEST_CODE = 448.0
LEAST_SCALE = torch.finfo(torch.float32).smallest_normal


class QuantizeCall(NamedTuple):
    x: Tensor
    codes: Tensor
    scales: Tensor
    group_size: int | None  # None: a whole row
    power_of_two: bool
    activation: str | None = None
    live_rows: Tensor | None = None
    scatter: Tensor | None = None


def is_plain(call: QuantizeCall) -> bool:
    """Whether it has none of the options for experts."""
    return call.activation is None and call.live_rows is None and call.scatter is None


def new_scales(x: Tensor, rows: int, groups: int) -> Tensor:
    """Column-major, with each column on 16 bytes."""
    return x.new_empty_strided((rows, groups), (1, (rows + 3) // 4 * 4), dtype=torch.float32)


def count_groups(call: QuantizeCall) -> int:
    """Those that it may read, if it can write any."""
    return len(call.x) * call.scales.shape[1] if len(call.scales) else 0


def group_length(call: QuantizeCall) -> int:
    return call.group_size or call.x.shape[1]
