"""The arguments of `lora_linear` as back ends get them, and the two calls that it stands for."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilewright._runtime.backend import Backend, Launch, NotPreferred
from tilewright.ops.gemm.calls import GemmCall
from tilewright.ops.lora.calls import Apply


class Linear(NamedTuple):
    """From `x` to `scales` it is an `Apply`, whose `y` is `out`."""

    x: Tensor
    a: Sequence[Tensor]
    b: Sequence[Tensor]
    out: Tensor
    table: Tensor
    max_loras: int
    max_tokens: int
    tokens: int
    scale: float
    scales: Tensor | None
    ranks: Tensor | None
    packed: bool
    weight: Tensor
    bias: Tensor | None


def gemm_of(call: Linear) -> GemmCall:
    return GemmCall(
        call.x, call.weight.t(), None, call.out, None, None, call.bias, 1.0, 0.0, 0, False, None
    )


def apply_of(call: Linear) -> Apply:
    return Apply(*call[:10], 0, call.ranks, call.packed)


def in_turn(gemm: Backend[GemmCall], apply: Backend[Apply]) -> Backend[Linear]:
    """The back end that runs the layer, and then adds the update."""

    def backend(call: Linear) -> Launch[Linear]:
        add_update = apply(apply_of(call))

        def followed(multiply: Launch[GemmCall]) -> Launch[Linear]:
            def launch(call: Linear) -> None:
                multiply(gemm_of(call))
                add_update(apply_of(call))

            return launch

        try:
            return followed(gemm(gemm_of(call)))
        except NotPreferred as reason:
            prepare = reason.prepare
            reason.prepare = lambda: followed(prepare())
            raise

    return backend
