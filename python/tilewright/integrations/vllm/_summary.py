"""The line that says which of a loaded model's layers run on our kernels."""

from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from torch import nn

import tilewright
from tilewright.integrations.vllm import _report
from tilewright.integrations.vllm._delta_net.layer import DeltaNet
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._lora.punica import Punica

_Part = tuple[str, str | None]  # what it is, and why it stays with vLLM if it does


def summarise(model: nn.Module) -> str:
    ours, theirs = [], []
    parts = (part for module in model.modules() for part in _parts(module))
    for (what, why), count in Counter(sorted(parts, key=itemgetter(0))).items():
        counted = f"{what} in {count} layer{'s' * (count > 1)}"
        if why:
            theirs.append(f"{counted} ({why})")
        else:
            ours.append(counted)
    served = " and ".join(ours) or "nothing in this model"
    left = "; ".join([*theirs, "all else, for which the plug-in has no kernels"])
    return f"tilewright {tilewright.__version__} runs {served}. Left to vLLM: {left}."


def _parts(module: Any) -> Iterator[_Part]:
    if wrapper := vars(module).get("punica_wrapper"):
        yield _lora(module, wrapper)
    yield from judging.parts(module)
    if any(kind.__name__ == "RoutedExperts" for kind in type(module).__mro__):
        yield "the experts", _report.differences.get("the choice of experts") or _experts(module)
    yield from vars(module).get("tilewright_indexer", {}).items()
    if isinstance(module, DeltaNet):
        yield "the gated delta net", module.obstacle
    elif kda := vars(module).get("tilewright_kda"):
        yield from kda.items()
    elif any(kind.__name__ == "GatedDeltaNetAttention" for kind in type(module).__mro__):
        unknown = f"{type(module).__name__} is not a layer that we replace"
        yield "the gated delta net", _report.differences.get("the delta net", unknown)


def _experts(layer: Any) -> str | None:
    from tilewright.integrations.vllm._experts.selection import obstacle_to_loaded

    return obstacle_to_loaded(layer)


def _lora(layer: Any, wrapper: object) -> _Part:
    if not isinstance(wrapper, Punica):
        return "LoRA", _report.differences.get("LoRA", f"it has a {type(wrapper).__name__}")
    from tilewright.integrations.vllm._lora.adoption import describe

    return describe(layer)
