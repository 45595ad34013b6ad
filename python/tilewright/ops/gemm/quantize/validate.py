"""What `quantize_fp8` accepts."""

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, Checker
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.quantize.calls import QuantizeCall


def quantize(check: Checker, call: QuantizeCall) -> None:
    groups = count_groups(check, call.x, call.group_size)
    check.tensor("codes", call.codes, call.x.shape, [torch.float8_e4m3fn], written=True)
    check.tensor("scales", call.scales, [call.x.shape[0], groups], [torch.float32], written=True)
    check.flag("power_of_two", call.power_of_two)


def count_groups(check: Checker, x: Tensor, group_size: int | None) -> int:
    """In each row of `x`."""
    check.tensor("x", x, ["M", "K"], HALF_DTYPES)
    if group_size is None:
        return 1
    if not isinstance(group_size, int) or group_size != BLOCK:
        check.wrong_value("group_size", f"{BLOCK}, or None for whole rows", repr(group_size))
    if x.shape[1] % BLOCK:
        check.wrong_value("K", f"a multiple of group_size, {BLOCK}", x.shape[1])
    return x.shape[1] // BLOCK
