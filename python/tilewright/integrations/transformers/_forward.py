"""Puts a forward of ours on one layer, and decides for each call whether transformers' runs."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

_log = logging.getLogger("tilewright.transformers")

# Under a device map, `forward` moves tensors and then calls this attribute.
_BEHIND_DEVICE_MAP = "_old_forward"


class Notes:
    """Says once for each model what it leaves to transformers."""

    def __init__(self) -> None:
        self._noted: set[str] = set()

    def add(self, what: str) -> None:
        if not torch.compiler.is_compiling() and what not in self._noted:
            self._noted.add(what)
            _log.warning("left to transformers: %s", what)


class Forward(ABC):
    """Stands in for a layer's `forward`. It keeps nothing from one call to the next."""

    def __init__(self, layer: Any, backend: str | None, notes: Notes) -> None:
        self.layer = layer
        self.backend = backend
        self._notes = notes

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        x, layer = hidden_states, self.layer
        obstacle = self._common_obstacle(x) or self.obstacle(x, *args, **kwargs)
        if obstacle is None:
            return self.run(x, *args, **kwargs)
        self._notes.add(f"{type(layer).__name__} {obstacle}")
        return type(layer).forward(layer, x, *args, **kwargs)

    @abstractmethod
    def obstacle(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        """Why `run` cannot serve this call, if it cannot. Nothing has been written yet."""

    @abstractmethod
    def run(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """What the layer's own `forward` returns."""

    def _common_obstacle(self, x: Tensor) -> str | None:
        if torch.is_grad_enabled() and (
            x.requires_grad or any(weight.requires_grad for weight in self.layer.parameters())
        ):
            return "where it needs gradients; use torch.no_grad() for inference"
        kind = x.device.type
        if kind == "meta" or x.numel() == 0:
            return "on inputs with no values"
        if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != x.dtype:
            return "under autocast to another dtype than its own"
        return None


def readable(weights: Iterable[Tensor], x: Tensor) -> bool:
    """Whether a kernel can take these weights as they lie, beside `x`."""
    return all(
        type(weight) is nn.Parameter
        and weight.device == x.device
        and weight.dtype in (x.dtype, torch.float32)
        for weight in weights
    )


def hooked(module: nn.Module) -> bool:
    """Whether skipping the module would skip someone's code. A device map's only moves tensors."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or _replaced(module)


def install(forward: Forward) -> bool:
    """Returns False, having changed nothing, if the layer runs a third party's forward."""
    layer = forward.layer
    uninstall(layer)
    norms = [getattr(layer, name) for name in ("q_norm", "k_norm") if hasattr(layer, name)]
    if _replaced(layer) or any(map(_class_is_patched, (layer, *norms))):
        return False
    vars(layer)[_slot(layer)] = forward
    return True


def uninstall(layer: nn.Module) -> None:
    state = vars(layer)
    if isinstance(state.get("forward"), Forward):
        del state["forward"]
    if isinstance(state.get(_BEHIND_DEVICE_MAP), Forward):
        state[_BEHIND_DEVICE_MAP] = MethodType(type(layer).forward, layer)


def _slot(module: nn.Module) -> str:
    return _BEHIND_DEVICE_MAP if hasattr(module, _BEHIND_DEVICE_MAP) else "forward"


def _replaced(module: nn.Module) -> bool:
    forward = getattr(module, _slot(module))
    return not (isinstance(forward, MethodType) and forward.__func__ is type(module).forward)


def _class_is_patched(module: nn.Module) -> bool:
    """Whether a class of transformers has a `forward`, or a decorator on it, from elsewhere."""
    if not type(module).__module__.startswith("transformers."):
        return False
    function: Any = type(module).forward
    while function is not None:
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith("transformers."):
            return True
        function = getattr(function, "__wrapped__", None)
    return False
