"""Decides what serves each of vLLM's LoRA layers."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from vllm.lora.layers import FusedMoEWithLoRA

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations.vllm._lora import experts, layers, linear, trials
from tilewright.integrations.vllm._lora.punica import Punica
from tilewright.integrations.vllm._lora.ranks import track
from tilewright.integrations.vllm._report import report

_EXPERTS = "LoRA on experts"

# For each wrapper, what went wrong in the trial of its first layer of experts.
_tried: WeakKeyDictionary[Punica, str | None] = WeakKeyDictionary()


def adopt(layer: Any) -> None:
    """Called when a layer is given our wrapper."""
    if isinstance(layer, FusedMoEWithLoRA):
        layer.tilewright_obstacle = report.obstacle_to(_EXPERTS, partial(_adopt_experts, layer))
    elif layers.is_served(layer) and _loads_as_we_know(layer):
        track(layer)
    if describe(layer)[1]:
        layer.punica_wrapper.share_with_vllm()


def fuse_linear_layers(model: nn.Module) -> None:
    """Runs once the model is loaded. One layer of each kind is tried."""
    ours = [one for one in model.modules() if isinstance(vars(one).get("punica_wrapper"), Punica)]

    def fuse() -> None:
        plain = linear.candidates(filter(layers.is_served, ours))
        for layer in {(type(one), type(one.base_layer)): one for one in plain}.values():
            trials.require_same_linear(layer)
        for layer in plain:
            linear.fuse(layer)
            report.fused.add(layer.base_layer.prefix)

    report.fused.clear()
    report.obstacle_to("the GEMMs of LoRA layers", fuse)


def describe(layer: Any) -> tuple[str, str | None]:
    """What a layer with our wrapper is, and why it stays with vLLM if it does."""
    if isinstance(layer, FusedMoEWithLoRA):
        return _EXPERTS, layer.tilewright_obstacle
    if layers.is_served(layer):
        return "LoRA with its GEMM" if linear.is_fused(layer) else "LoRA", None
    return f"the LoRA of {type(layer).__name__}", "it may call kernels that only vLLM has"


def _adopt_experts(layer: Any) -> None:
    experts.require_servable(layer)
    wrapper = layer.punica_wrapper
    if wrapper not in _tried:
        _tried[wrapper] = report.obstacle_to(_EXPERTS, partial(trials.require_same_experts, layer))
    if difference := _tried[wrapper]:
        raise Incompatible(difference)
    experts.adopt(layer)


def _loads_as_we_know(layer: Any) -> bool:
    return named_parameters(layer.set_lora) == ["index", "lora_a", "lora_b"]
