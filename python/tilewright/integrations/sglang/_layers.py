"""What the parts that take over layers share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from sglang.srt.runtime_context import get_device, get_exec
from torch import nn

_Entry = TypeVar("_Entry")

BACKEND = "cuda"  # nothing shows our other back ends to beat SGLang's kernels


def compute_device() -> torch.device:
    return torch.device(get_device().device)


def obstacle(device: torch.device) -> str | None:
    """What keeps any such layer with SGLang, if its weights lie on this device."""
    mode = get_exec().deterministic
    if mode.enable_deterministic_inference or mode.rl_on_policy_target:
        return "in deterministic inference, they keep SGLang's own bits"
    if get_exec().kernel.enable_nvidia_megakernel:
        return "you chose the megakernel"
    if device.type != compute_device().type:
        return "its weights are offloaded"
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    if BACKEND == "cuda" and not is_hopper:
        return "the device is not a Hopper GPU"
    return None


def find(model: nn.Module, table: Mapping[str, _Entry]) -> Iterator[tuple[Any, _Entry]]:
    """Each layer that has or inherits a method that the table names, as `Class.method`."""
    for layer in model.modules():
        for name, entry in table.items():
            method: Callable[..., Any] | None = getattr(type(layer), name.partition(".")[2], None)
            if getattr(method, "__qualname__", None) == name:
                yield layer, entry
