"""Puts a patched copy of transformers' `forward` on a layer, and takes it off again."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.integrations._compatibility import Incompatible, Notes, trial

GRADIENTS = "it needs gradients; use torch.no_grad() for inference"

# Under a device map, `forward` moves tensors and then calls this attribute.
_BEHIND_DEVICE_MAP = "_old_forward"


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
    vars(layer).update(patch.attributes(layer), **{_slot(layer): _Forward(patch, layer)})


def uninstall(layer: nn.Module) -> None:
    state = vars(layer)
    for slot in ("forward", _BEHIND_DEVICE_MAP):
        if isinstance(state.get(slot), _Forward):
            for name in state.pop(slot).patch.attributes(layer):
                state.pop(name, None)
            if slot == _BEHIND_DEVICE_MAP:
                state[slot] = MethodType(type(layer).forward, layer)


def replaced(module: nn.Module) -> bool:
    """Whether its forward is another than its class's. A device map's only moves tensors."""
    forward = getattr(module, _slot(module))
    return not (isinstance(forward, MethodType) and forward.__func__ is type(module).forward)


def hooked(module: nn.Module) -> bool:
    """Whether to skip the module would be to skip someone's code."""
    return bool(module._forward_hooks or module._forward_pre_hooks) or replaced(module)


def common_obstacle(x: Tensor, *others: Tensor | None) -> str | None:
    """Why no op of ours can take these tensors, if none can."""
    tensors = [x, *(tensor for tensor in others if tensor is not None)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return GRADIENTS
    if x.device.type == "meta" or x.numel() == 0:
        return "its inputs have no values"
    if any(tensor.device != x.device for tensor in tensors):
        return "its weights or states are offloaded"
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors):
        return "its tensors are sharded or wrapped"
    return None


def in_a_graph(tensor: Tensor) -> bool:
    """A compiled or a CUDA graph can neither read a tensor back, nor follow it to a new address."""
    return torch.compiler.is_compiling() or (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _slot(module: nn.Module) -> str:
    return _BEHIND_DEVICE_MAP if hasattr(module, _BEHIND_DEVICE_MAP) else "forward"
