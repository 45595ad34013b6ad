"""What vLLM's LoRA layers ask of their wrapper.

A wrapper's methods take `**kwargs`, so their signatures do not say what a release passes. The
layers' source does.
"""

import ast
import functools
import inspect
import sys
from typing import Any

from vllm.lora.layers import (
    BaseLayerWithLoRA,
    LogitsProcessorWithLoRA,
    VocabParallelEmbeddingWithLoRA,
)
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations._trial import descendants
from tilewright.integrations.vllm._lora.punica import Punica

SERVED = ("add_shrink", "add_expand", "add_lora_embedding", "add_lora_linear", "add_lora_logits")
# A layer of experts has stacks of the same names, and other modules call its wrapper.
_DENSE = (BaseLinearLayerWithLoRA, VocabParallelEmbeddingWithLoRA, LogitsProcessorWithLoRA)


def is_served(layer: Any) -> bool:
    """Whether it is a dense layer of vLLM's own that needs no kernel but ours."""
    modules = {kind.__module__ for kind in type(layer).__mro__ if _is_layer(kind)}
    is_dense = isinstance(layer, _DENSE) and "lora_b_stacked" in vars(layer)
    return is_dense and all(
        module.startswith("vllm.") and all(method in SERVED for method, _ in _calls(module))
        for module in modules
    )


def require_known_keywords() -> None:
    """Raises `Incompatible` if a layer passes one that we do not implement."""
    modules = {kind.__module__ for kind in descendants(BaseLayerWithLoRA)}
    for module in sorted(name for name in modules if name.startswith("vllm.")):
        for method, keywords in _calls(module):
            known = named_parameters(getattr(Punica, method)) if method in SERVED else keywords
            if unknown := [keyword for keyword in keywords if keyword not in known]:
                raise Incompatible(f"{module} passes {', '.join(unknown)} to {method}")


def _is_layer(kind: type) -> bool:
    return issubclass(kind, BaseLayerWithLoRA)


@functools.cache
def _calls(module: str) -> list[tuple[str, list[str]]]:
    """The method and the keywords of each `punica_wrapper.method(...)` in a module."""
    calls = []
    for node in ast.walk(ast.parse(inspect.getsource(sys.modules[module]))):
        match node:
            case ast.Call(ast.Attribute(ast.Attribute(attr="punica_wrapper"), method), _, keywords):
                calls.append((method, [keyword.arg or "**" for keyword in keywords]))
    return calls
