"""What keeps a module, or the tensors of a call, from our ops."""

from types import MethodType

import torch
from torch import Tensor, nn

GRADIENTS = "it needs gradients; use torch.no_grad() for inference"

# Under a device map, `forward` moves tensors and then calls this attribute.
BEHIND_DEVICE_MAP = "_old_forward"


def replaced(module: nn.Module) -> bool:
    """Whether its forward is another than its class's. A device map's only moves tensors."""
    forward = getattr(module, forward_slot(module))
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


def forward_slot(module: nn.Module) -> str:
    return BEHIND_DEVICE_MAP if hasattr(module, BEHIND_DEVICE_MAP) else "forward"
