"""What `gated_activation` accepts."""

from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm.gated.calls import GATES, GatedCall


def gated_activation(check: Checker, call: GatedCall) -> None:
    width = result_width(check, call.x, call.activation)
    check.tensor("out", call.out, [call.x.shape[0], width], [call.x.dtype], written=True)
    live_rows(check, call.live_rows)


def result_width(check: Checker, x: Tensor, activation: str) -> int:
    check.tensor("x", x, ["M", "2 K"], HALF_DTYPES)
    gate(check, activation)
    if x.shape[1] % 2:
        check.wrong_value("x", "of even width: gates, and then as many values", x.shape[1])
    return x.shape[1] // 2


def gate(check: Checker, activation: str) -> None:
    if activation not in GATES:
        check.wrong_value("activation", f"one of {', '.join(map(repr, GATES))}", repr(activation))


def live_rows(check: Checker, count: Tensor | None) -> None:
    if count is not None:
        check.tensor("live_rows", count, [1], INDEX_DTYPES)
