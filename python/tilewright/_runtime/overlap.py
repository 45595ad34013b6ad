"""Whether strided views share bytes. Slices of one fused tensor interleave, and share none."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright._runtime.signature import is_wrapper, span

# The question is NP-hard. Views that are made by slicing and transposing take a few steps.
_MAX_STEPS = 1 << 20
_WITHOUT_ADDRESSES = ("meta", "mps")


def has_address(tensor: Tensor) -> bool:
    """A traced call has none, and is checked when it runs."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or is_wrapper(tensor)
        or tensor.device.type in _WITHOUT_ADDRESSES
    )


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether a byte of one is a byte of the other, or that is too hard to rule out."""
    within_reach = first.data_ptr() < _end(second) and second.data_ptr() < _end(first)
    return within_reach and _share(_outline(first), _outline(second))


def overlaps_itself(tensor: Tensor) -> bool:
    """Two elements that share an address first differ along some axis, so this tries each."""
    if tensor.is_contiguous():
        return False
    rest = _outline(tensor)
    for _ in range(tensor.dim()):
        if _share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def same_view(first: Tensor, second: Tensor) -> bool:
    def layout(tensor: Tensor) -> Sequence[object]:
        steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
        return tensor.data_ptr(), tensor.dtype, tensor.shape, steps

    return layout(first) == layout(second)


def _end(tensor: Tensor) -> int:
    return tensor.data_ptr() + span(tensor.shape, tensor.stride(), tensor.dtype)


def _outline(tensor: Tensor) -> Any:
    """An array with the tensor's addresses, which may be a GPU's: it must never be read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * size for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: Any, second: Any) -> bool:
    try:
        return np.shares_memory(first, second, _MAX_STEPS)
    except (np.exceptions.TooHardError, OverflowError):
        return True
