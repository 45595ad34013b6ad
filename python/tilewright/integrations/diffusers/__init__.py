"""Run diffusers' models on our kernels. docs/diffusers.md says what is served."""

import logging
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Notes
from tilewright.integrations.diffusers._families import FAMILIES
from tilewright.integrations.diffusers._fusion import Fusion
from tilewright.integrations.diffusers._processor import fused, unfused
from tilewright.integrations.diffusers._tables import Tables, unwatch

__all__ = ["accelerate", "restore"]

_log = logging.getLogger("tilewright.diffusers")

Model = TypeVar("Model")


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Route the QK-norm + RoPE of FLUX and Qwen-Image to our kernel.

    Replaces the attention processors of `model`, a transformer or a pipeline, and returns it. Its
    modules and weights stay as they are, and so do other models. `backend` is passed on to the
    kernel. A processor that this release computes differently is left alone, with a warning.
    """
    check = Checker("accelerate")
    modules = _modules(check, model)
    check.backend(backend)
    restore(model)
    notes, tables, served = Notes("diffusers"), Tables(), Counter[str]()
    fusions: dict[type, Fusion] = {}
    for owner in filter(_has_rope, modules):
        for layer in filter(_has_processor, owner.modules()):
            kind = type(layer.processor)
            if kind.__name__ not in FAMILIES or not kind.__module__.startswith("diffusers.models."):
                notes.add(f"layers whose processor is {kind.__name__}")
                continue
            if kind not in fusions:
                fusions[kind] = Fusion(kind, tables, backend, notes)
            if fusions[kind].compatible:
                layer.set_processor(fused(layer.processor, fusions[kind]))
                tables.watch(owner)
                served[kind.__name__] += 1
    if served:
        _log.info("replaced %s", ", ".join(f"{count} {name}" for name, count in served.items()))
    if not fusions:
        _log.warning("replaced nothing: %s has no layer that we serve", type(model).__name__)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return `model`."""
    for module in _modules(Checker("restore"), model):
        unwatch(module)
        if _has_processor(module):
            module.set_processor(unfused(module.processor))
    return model


def _modules(check: Checker, model: object) -> list[Any]:
    components = {"": model} if isinstance(model, nn.Module) else getattr(model, "components", None)
    if not isinstance(components, Mapping):
        check.wrong_type("model", "a torch.nn.Module or a pipeline", type(model).__name__)
    return [*nn.ModuleList(c for c in components.values() if isinstance(c, nn.Module)).modules()]


def _has_rope(module: nn.Module) -> bool:
    """A transformer or a ControlNet, which works out the angles for all its layers in each call."""
    return "pos_embed" in module._modules


def _has_processor(module: nn.Module) -> bool:
    return hasattr(type(module), "set_processor")
