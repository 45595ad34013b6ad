"""Has the block-scaled down projection of an MLP apply the SiLU, as it quantises its input."""

from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import RowParallelLinear

from tilewright.integrations._compatibility import named_parameters
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._linear.eight_bit import BLOCK_FP8

_SILU = BLOCK_FP8._replace(name="SiLU with its quantising")
_PLAIN = {"gate_up_proj", "act_fn", "down_proj", "maybe_fused_act_quant"}


def take_over(model: nn.Module) -> None:
    """Runs after the linear layers have been taken over."""
    for mlp in filter(_is_plain, model.modules()):
        kind = type(mlp.get_submodule("down_proj").quant_method)
        if judging.admits(mlp, _SILU, None, kind, partial(_try, mlp)):
            mlp.forward = MethodType(forward, mlp)


def forward(self: Any, x: Tensor) -> Tensor:
    gate_up, _ = self.gate_up_proj(x)
    y: Tensor = self.down_proj(gate_up)[0]
    return y


def _is_plain(mlp: Any) -> bool:
    """LoRA on the down projection, for one, needs the activations themselves."""
    down: Any = getattr(mlp, "down_proj", None)
    return (
        type(down) is RowParallelLinear
        and down.input_is_parallel
        and [*judging.parts(down)] == [(BLOCK_FP8.name, None)]
        and type(getattr(mlp, "act_fn", None)) is SiluAndMul
        and "forward" not in vars(mlp)
        and named_parameters(mlp.forward) == ["x"]
        and {*mlp.forward.__code__.co_names} <= _PLAIN
    )


def _try(mlp: Any) -> None:
    """From the gate and the up on, and with no exchange between ranks."""
    down = mlp.down_proj

    def run(forward: Any, gate_up: Tensor, bias: Tensor) -> Any:
        twin = SimpleNamespace(
            gate_up_proj=lambda x: (x, None),
            act_fn=lambda x: mlp.act_fn.forward_native(x.float()).to(x.dtype),  # as when compiled
            down_proj=lambda x: (down.quant_method.apply(down, x, bias), None),
        )
        return forward(twin, gate_up)

    ours, theirs = partial(run, forward), partial(run, type(mlp).forward)
    n, k = down.weight.shape
    judging.require_same(mlp, ours, theirs, (2 * k, n), down.weight.device)
