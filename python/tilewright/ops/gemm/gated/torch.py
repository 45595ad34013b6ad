"""`gated_activation` in PyTorch, for any device."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm.gated.calls import GatedCall

_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@serves_every_call
def gated_activation(call: GatedCall) -> None:
    x = live(call.x, call.live_rows)
    call.out[: len(x)] = gated(x, call.activation)


def live(x: Tensor, live_rows: Tensor | None) -> Tensor:
    return x if live_rows is None else x[: max(int(live_rows), 0)]


def gated(x: Tensor, activation: str) -> Tensor:
    gates, values = x.float().tensor_split(2, dim=1)
    return (_GATES[activation](gates) * values).to(x.dtype)
