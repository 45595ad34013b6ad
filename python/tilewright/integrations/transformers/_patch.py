"""Puts a patched copy of transformers' `forward` on a layer, and takes it off again."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from tilewright.integrations._compatibility import Incompatible, Notes, trial
from tilewright.integrations._obstacles import BEHIND_DEVICE_MAP, forward_slot


class Patch(ABC):
    """The forward of one class of layer, with some of its work turned to our kernels."""

    def __init__(self, kind: Any, config: Any, backend: str | None, notes: Notes) -> None:
        self.kind = kind
        self.config = config
        self.backend = backend
        self.original = kind.forward
        self._notes = notes
        try:
            with trial():
                self._prepare()
            self.compatible = True
        except Incompatible as difference:
            self.decline(str(difference))
            self.compatible = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be loaded under another release, so it is judged again."""
        return type(self), (self.kind, self.config, self.backend, self._notes)

    @abstractmethod
    def _prepare(self) -> None:
        """Builds the copy and compares our parts with transformers', or raises `Incompatible`."""

    @abstractmethod
    def forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the layer's own `forward` does."""

    def attributes(self, layer: nn.Module) -> dict[str, object]:
        """What the copy reads from a layer beside what is there."""
        return {}

    def decline(self, why: str) -> None:
        self._notes.add(f"{self.kind.__name__}, as {why}")

    def lookup(self, name: str) -> Any:
        """What a global name means to the layer's own `forward`."""
        namespace = inspect.unwrap(self.original).__globals__
        if name not in namespace:
            raise Incompatible(f"{namespace['__name__']} has no {name}")
        return namespace[name]


class _Forward:
    def __init__(self, patch: Patch, layer: nn.Module) -> None:
        self.patch = patch
        self.layer = layer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        patch, layer = self.patch, self.layer
        own: Callable[..., Any] = type(layer).forward
        if own is not patch.original:
            patch.decline("its class got another forward after accelerate")
        elif patch.compatible:
            return patch.forward(layer, *args, **kwargs)
        return own(layer, *args, **kwargs)


def install(patch: Patch, layer: nn.Module) -> None:
    vars(layer).update(patch.attributes(layer), **{forward_slot(layer): _Forward(patch, layer)})


def uninstall(layer: nn.Module) -> None:
    state = vars(layer)
    for slot in ("forward", BEHIND_DEVICE_MAP):
        if isinstance(state.get(slot), _Forward):
            for name in state.pop(slot).patch.attributes(layer):
                state.pop(name, None)
            if slot == BEHIND_DEVICE_MAP:
                state[slot] = MethodType(type(layer).forward, layer)
