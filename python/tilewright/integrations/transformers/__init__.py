"""Run transformers' models on our kernels. docs/transformers.md says what is served."""

import logging
from collections import Counter
from collections.abc import Container, Iterator
from typing import TypeVar

from torch import nn

from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Notes
from tilewright.integrations._obstacles import replaced
from tilewright.integrations.transformers._delta_net import DeltaNet
from tilewright.integrations.transformers._models import HYBRID_MODELS, LAYERS
from tilewright.integrations.transformers._packing import unwatch_positions, watch_positions
from tilewright.integrations.transformers._patch import Patch, install, uninstall

__all__ = ["accelerate", "restore"]

_log = logging.getLogger("tilewright.transformers")

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Route QK-norm + RoPE, linear attention and the lightning indexer to our kernels.

    Patches the layers of `model`, which may be a `PeftModel`, in place and returns it. Its modules
    and weights stay as they are, and so do other models. `backend` is passed on to the kernels.
    A layer that this release of transformers computes differently is left alone, with a warning.
    """
    check = Checker("accelerate")
    _require_module(check, model)
    check.backend(backend)
    layers = _named(restore(model), LAYERS)
    notes, served = Notes("transformers"), Counter[str]()
    patches: dict[tuple[type, int], Patch] = {}
    for layer, config in layers.items():
        kind, name = type(layer), type(layer).__name__
        if replaced(layer):
            notes.add(f"{name} layers whose forward something else has replaced")
            continue
        if (key := (kind, id(config))) not in patches:
            patches[key] = LAYERS[name](kind, config, backend, notes)
        if patches[key].compatible:
            install(patches[key], layer)
            served[name] += 1
    if any(isinstance(patch, DeltaNet) and patch.compatible for patch in patches.values()):
        for hybrid in _named(model, HYBRID_MODELS):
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
    for layer in _named(model, LAYERS):
        uninstall(layer)
    for hybrid in _named(model, HYBRID_MODELS):
        unwatch_positions(hybrid)
    return model


def _require_module(check: Checker, model: object) -> None:
    if not isinstance(model, nn.Module):
        check.wrong_type("model", "a torch.nn.Module", type(model).__name__)


def _named(model: nn.Module, names: Container[str]) -> dict[nn.Module, object]:
    """The modules whose classes have one of these names, and their configs.

    Only transformers' own count: a subclass, or remote code, may do anything.
    """
    return {
        module: config
        for module, config in _with_configs(model, None)
        if type(module).__name__ in names
        and type(module).__module__.startswith("transformers.models.")
    }


def _with_configs(module: nn.Module, outer: object) -> Iterator[tuple[nn.Module, object]]:
    """A module that keeps no config, as a delta net, has that of the innermost one around it."""
    config = getattr(module, "config", outer)
    yield module, config
    for child in module.children():
        yield from _with_configs(child, config)
