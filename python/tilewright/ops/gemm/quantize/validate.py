"""What `quantize_fp8` accepts."""

import torch

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.gated import validate as gated
from tilewright.ops.gemm.quantize.calls import QuantizeCall, is_plain


def quantize(check: Checker, call: QuantizeCall) -> None:
    width, groups = _operands(check, call)
    rows: int | str = call.x.shape[0] if call.scatter is None else "rows"
    check.tensor("codes", call.codes, [rows, width], [torch.float8_e4m3fn], written=True)
    shape = [call.codes.shape[0], groups]
    check.tensor("scales", call.scales, shape, [torch.float32], written=True)
    check.flag("power_of_two", call.power_of_two)
    gated.live_rows(check, call.live_rows)


def _operands(check: Checker, call: QuantizeCall) -> tuple[int, int]:
    """Returns how many values and groups a row of the results has."""
    if call.activation is None:
        check.tensor("x", call.x, ["M", "K"], HALF_DTYPES)
        width = call.x.shape[1]
    else:
        width = gated.result_width(check, call.x, call.activation)
    if call.scatter is not None:
        check.tensor("scatter", call.scatter, [call.x.shape[0], "copies"], INDEX_DTYPES)
    if call.group_size is None:
        if not is_plain(call):
            check.wrong_value("group_size", f"{BLOCK} with activation, live_rows or scatter", None)
        return width, 1
    if not isinstance(call.group_size, int) or call.group_size != BLOCK:
        check.wrong_value("group_size", f"{BLOCK}, or None for whole rows", repr(call.group_size))
    if width % BLOCK:
        check.wrong_value("K", f"a multiple of group_size, {BLOCK}", width)
    return width, width // BLOCK


def indices(check: Checker, call: QuantizeCall) -> None:
    if call.scatter is not None:
        live = None if call.live_rows is None else max(int(call.live_rows), 0)
        check.indices("scatter", call.scatter[:live], len(call.codes), distinct=True)
