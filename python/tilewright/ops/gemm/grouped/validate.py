"""What `grouped_gemm` accepts."""

import torch

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm import block_scales
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows

FP8 = torch.float8_e4m3fn


def grouped_gemm(check: Checker, call: GroupedCall) -> None:
    operands(check, call)
    rows, (groups, _, n) = count_rows(call), call.b.shape
    check.tensor("offsets", call.offsets, [groups + 1], INDEX_DTYPES)
    if call.scatter is not None:
        check.tensor("scatter", call.scatter, [rows], INDEX_DTYPES)
    shape: list[int | str] = [rows if call.scatter is None else "rows", n]
    dtypes = HALF_DTYPES if call.a.dtype == FP8 else [call.a.dtype]
    check.tensor("out", call.out, shape, dtypes, written=True)
    if call.weights is not None:
        check.tensor("weights", call.weights, [call.out.shape[0]], [torch.float32])
    _scales(check, call)


def operands(check: Checker, call: GroupedCall) -> None:
    """All that sets the shape and dtype of a new result."""
    check.tensor("a", call.a, ["rows", "K"], (*HALF_DTYPES, FP8))
    check.tensor("b", call.b, ["groups", call.a.shape[1], "N"], [call.a.dtype])
    if call.gather is not None:
        check.tensor("gather", call.gather, ["rows"], INDEX_DTYPES)


def _scales(check: Checker, call: GroupedCall) -> None:
    groups, k, n = call.b.shape
    if call.a.dtype == FP8 and k % block_scales.BLOCK:
        check.wrong_value("K", f"a multiple of {block_scales.BLOCK} in fp8", k)
    of_a, of_b = block_scales.shapes(call.a.shape[0], n, k)
    scales = ("scale_a", call.scale_a, of_a), ("scale_b", call.scale_b, [groups, *of_b])
    for name, scale, shape in scales:
        if call.a.dtype == FP8:
            check.tensor(name, scale, shape, [torch.float32])
        elif scale is not None:
            check.wrong_value(name, "None with 16-bit operands", "a value")


def indices(check: Checker, call: GroupedCall) -> None:
    rows, last = count_rows(call), 0
    for place, offset in enumerate(call.offsets.tolist()):
        if not last <= offset <= rows:
            expected = f"from {last} to {rows}, as offsets may neither fall nor pass the rows"
            check.wrong_value(f"offsets[{place}]", expected, offset)
        last = offset
    live = slice(int(call.offsets[0]), last)
    if call.gather is not None:
        check.indices("gather", call.gather[live], len(call.a))
    if call.scatter is not None:
        check.indices("scatter", call.scatter[live], len(call.out), distinct=True)
