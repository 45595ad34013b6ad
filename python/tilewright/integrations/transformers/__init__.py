"""Run transformers' models on our kernels. docs/transformers.md says what is served."""

import logging
from collections import Counter
from collections.abc import Container
from typing import TypeVar

from torch import nn

from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Notes
from tilewright.integrations._obstacles import replaced
from tilewright.integrations.transformers._attention import (
    Attention,
    MropeAttention,
    ZeroCenteredAttention,
)
from tilewright.integrations.transformers._delta_net import (
    DeltaNet,
    InterleavedDeltaNet,
    SplitDeltaNet,
)
from tilewright.integrations.transformers._indexer import Indexer
from tilewright.integrations.transformers._packing import unwatch_positions, watch_positions
from tilewright.integrations.transformers._patch import Patch, install, uninstall

__all__ = ["accelerate", "restore"]

# By name, so that no model is imported for our sake. A subclass, or remote code, may do anything.
_PATCHES: dict[str, type[Patch]] = {
    "DeepseekV32Indexer": Indexer,
    "GlmMoeDsaIndexer": Indexer,
    "Qwen3Attention": Attention,
    "Qwen3MoeAttention": Attention,
    "Qwen3NextAttention": ZeroCenteredAttention,
    "Qwen3NextGatedDeltaNet": InterleavedDeltaNet,
    "Qwen3_5Attention": MropeAttention,
    "Qwen3_5GatedDeltaNet": SplitDeltaNet,
    "Qwen3_5MoeAttention": MropeAttention,
    "Qwen3_5MoeGatedDeltaNet": SplitDeltaNet,
}
_HYBRID_MODELS = ("Qwen3NextModel", "Qwen3_5TextModel", "Qwen3_5MoeTextModel")

_log = logging.getLogger("tilewright.transformers")

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Route Qwen's delta net and QK-norm + RoPE, and the lightning indexer, to our kernels.

    Patches the layers of `model`, which may be a `PeftModel`, in place and returns it. Its modules
    and weights stay as they are, and so do other models. `backend` is passed on to the kernels.
    A layer that this release of transformers computes differently is left alone, with a warning.
    """
    check = Checker("accelerate")
    _require_module(check, model)
    check.backend(backend)
    layers = _named(restore(model), _PATCHES)
    notes, served = Notes("transformers"), Counter[str]()
    patches: dict[type, Patch] = {}
    for layer in layers:
        kind, name = type(layer), type(layer).__name__
        if replaced(layer):
            notes.add(f"{name} layers whose forward something else has replaced")
            continue
        if kind not in patches:
            patches[kind] = _PATCHES[name](kind, _config_of(layer, model), backend, notes)
        if patches[kind].compatible:
            install(patches[kind], layer)
            served[name] += 1
    if any(issubclass(_PATCHES[name], DeltaNet) for name in served):
        for hybrid in _named(model, _HYBRID_MODELS):
            watch_positions(hybrid)
    if served:
        counts = ", ".join(f"{count} {name}" for name, count in served.items())
        _log.info("replaced the forward of %s", counts)
    if not layers:
        _log.warning("replaced nothing: %s has no layer that we serve", type(model).__name__)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return `model`."""
    _require_module(Checker("restore"), model)
    for layer in _named(model, _PATCHES):
        uninstall(layer)
    for hybrid in _named(model, _HYBRID_MODELS):
        unwatch_positions(hybrid)
    return model


def _require_module(check: Checker, model: object) -> None:
    if not isinstance(model, nn.Module):
        check.wrong_type("model", "a torch.nn.Module", type(model).__name__)


def _config_of(layer: nn.Module, model: nn.Module) -> object:
    """That of the innermost module around it that has one. A delta net keeps none itself."""
    owners = [m for m in model.modules() if hasattr(m, "config") and layer in m.modules()]
    return owners[-1].config if owners else None


def _named(model: nn.Module, names: Container[str]) -> list[nn.Module]:
    """The modules whose classes are transformers' own, and have one of these names."""
    return [
        module
        for module in model.modules()
        if type(module).__name__ in names
        and type(module).__module__.startswith("transformers.models.")
    ]
