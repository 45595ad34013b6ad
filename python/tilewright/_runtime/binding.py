"""The way into a CUDA extension."""

from collections.abc import Callable
from functools import partial

import torch


def current_stream(device_index: int) -> int:
    """The raw handle: `torch.cuda.current_stream` spends microseconds on a wrapper object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def stream_reader(device_index: int) -> Callable[[], int]:
    """`current_stream` for an extension to call, with no Python in between."""
    return partial(torch._C._cuda_getCurrentRawStream, device_index)
