"""The one way into a CUDA extension. csrc/common/cuda/host/binding.h is its other half."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from tilewright._runtime import native
from tilewright._runtime.allocation import allocator_like
from tilewright._runtime.backend import Call, Launch


def bind(family: str, op: str, call: Call, device: torch.device, /, **plan: object) -> Launch[Call]:
    """The launch of the class that csrc/<family>/cuda/binding.cc defines as `op`.

    The class reads the call's layouts itself, so `plan` holds only what the back end has chosen.
    Raises `DoesNotFit` if the device cannot hold one of its kernels.
    """
    # `torch.cuda.current_stream` would spend microseconds on a wrapper object.
    stream = partial(torch._C._cuda_getCurrentRawStream, device.index)

    def allocator(size: int) -> Callable[[], torch.Tensor]:
        return allocator_like(torch.empty(size, dtype=torch.uint8, device=device))

    prepare = getattr(native.load(family), op)
    return prepare(call, SimpleNamespace(**plan), device.index, stream, allocator)


def count_sms(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
