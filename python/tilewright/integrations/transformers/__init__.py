"""Run transformers' Qwen models on our kernels. docs/engines.md says what is served."""

import logging
from collections import Counter
from typing import TypeVar

import transformers
from torch import nn

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import require_backend
from tilewright.integrations._checks import require_release
from tilewright.integrations.transformers._attention import Attention, GatedAttention
from tilewright.integrations.transformers._delta_net import FusedDeltaNet, SplitDeltaNet
from tilewright.integrations.transformers._forward import Forward, Notes, install, uninstall

__all__ = ["accelerate", "restore"]

_RELEASES = ("5.17",)

# By name, so that no model is imported for our sake. A subclass, or remote code, may do anything.
_FORWARDS: dict[str, type[Forward]] = {
    "Qwen3Attention": Attention,
    "Qwen3MoeAttention": Attention,
    "Qwen3NextAttention": GatedAttention,
    "Qwen3NextGatedDeltaNet": FusedDeltaNet,
    "Qwen3_5Attention": GatedAttention,
    "Qwen3_5GatedDeltaNet": SplitDeltaNet,
    "Qwen3_5MoeAttention": GatedAttention,
    "Qwen3_5MoeGatedDeltaNet": SplitDeltaNet,
}

_log = logging.getLogger("tilewright.transformers")

Model = TypeVar("Model", bound=nn.Module)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Route the delta rule and the QK-norm + RoPE of Qwen3, Qwen3-Next and Qwen3.5 to our kernels.

    Patches the layers of `model`, which may be a `PeftModel`, in place and returns it. Its modules
    and weights stay as they are, and so do other models. `backend` is passed on to the kernels.
    """
    require_release("accelerate", "transformers", transformers.__version__, _RELEASES)
    check = Checker("accelerate")
    layers = _layers(check, model)
    require_backend(check, backend)
    notes, replaced = Notes(), Counter[str]()
    for layer in layers:
        name = type(layer).__name__
        if name not in _FORWARDS or not type(layer).__module__.startswith("transformers.models."):
            continue
        if install(_FORWARDS[name](layer, backend, notes)):
            replaced[name] += 1
        else:
            notes.add(f"{name} layers whose forward something else has replaced")
    if replaced:
        counts = ", ".join(f"{count} {name}" for name, count in replaced.items())
        _log.info("replaced the forward of %s", counts)
    else:
        _log.warning("replaced nothing: %s has no layer that we serve", type(model).__name__)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return `model`."""
    for layer in _layers(Checker("restore"), model):
        uninstall(layer)
    return model


def _layers(check: Checker, model: object) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        check.wrong_type("model", "a torch.nn.Module", type(model).__name__)
    return list(model.modules())
