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


def group_length(call: QuantizeCall) -> int:
    return call.group_size or call.x.shape[1]
