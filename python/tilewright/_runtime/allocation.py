"""Allocates tensors of one layout in half the time that `torch.empty` takes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# What `torch.compile`'s own code calls. It skips torch's dispatcher, and uses the current device.
_empty_on_current_gpu = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def allocator_like(tensor: Tensor) -> Callable[[], Tensor]:
    """Makes new tensors with the shape, strides, dtype and device of this one, and drops it."""
    shape, strides, dtype = tuple(tensor.shape), tensor.stride(), tensor.dtype
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=tensor.device)
    if not tensor.is_cuda or _empty_on_current_gpu is None:
        return anywhere
    quickly = partial(_empty_on_current_gpu, shape, strides, dtype)
    if torch.cuda.device_count() == 1:
        return quickly
    own_gpu, current_gpu = tensor.get_device(), torch._C._cuda_getDevice
    return lambda: quickly() if current_gpu() == own_gpu else anywhere()
