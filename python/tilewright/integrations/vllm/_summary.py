"""The line that says which of a loaded model's layers run on our kernels."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from tilewright.integrations._report import Part
from tilewright.integrations.vllm._delta_net.layer import DeltaNet
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._lora.punica import Punica
from tilewright.integrations.vllm._report import report


def summarise(model: nn.Module) -> None:
    report.summarise(part for module in model.modules() for part in _parts(module))


def _parts(module: Any) -> Iterator[Part]:
    if wrapper := vars(module).get("punica_wrapper"):
        yield _lora(module, wrapper)
    yield from judging.parts(module)
    if any(kind.__name__ == "RoutedExperts" for kind in type(module).__mro__):
        yield "the experts", report.differences.get("the choice of experts") or _experts(module)
    yield from vars(module).get("tilewright_indexer", {}).items()
    if isinstance(module, DeltaNet):
        yield "the gated delta net", module.obstacle
    elif kda := vars(module).get("tilewright_kda"):
        yield from kda.items()
    elif any(kind.__name__ == "GatedDeltaNetAttention" for kind in type(module).__mro__):
        unknown = f"{type(module).__name__} is not a layer that we replace"
        yield "the gated delta net", report.differences.get("the delta net", unknown)


def _experts(layer: Any) -> str | None:
    from tilewright.integrations.vllm._experts.selection import obstacle_to_loaded

    return obstacle_to_loaded(layer)


def _lora(layer: Any, wrapper: object) -> Part:
    if not isinstance(wrapper, Punica):
        return "LoRA", report.differences.get("LoRA", f"it has a {type(wrapper).__name__}")
    from tilewright.integrations.vllm._lora.adoption import describe

    return describe(layer)
