"""A call's signature: all that validation and back ends may decide by.

- Of a tensor: its shape, strides, dtype, device and address modulo 16, whether it needs grad, and
  whether it is negated lazily, like the imaginary part of a conjugate.
- Of tensors whose spans of memory intersect: how far apart they start, which settles their overlap.
- Of a float: its sign alone if fp32 holds it as a normal number, and otherwise its value.
- Of anything else: its value.

csrc/common/cuda/host/signature.h reads the same, several times faster.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MIN_NORMAL, MAX_FINITE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max

_NO_TENSORS = frozenset({type(None), bool, int, float, str, list, tuple})  # isinstance is slow

_Strides = tuple[int, ...]
_Extent = tuple[int, int, int]  # a tensor's address, its span, and its place in the key


def signature_of(call: Iterable[Any]) -> tuple[object, ...]:
    """Flat, because this is the hot path."""
    key: list[object] = []
    extents: list[_Extent] = []
    _append(call, key, extents)
    extents.sort()
    reach = first_start = first_place = 0
    for start, length, place in extents:
        if start >= reach:
            first_start, first_place, reach = start, place, start + length
        elif length:
            key += (place, first_place, start - first_start)
            reach = max(reach, start + length)
    return tuple(key)


def _append(values: Iterable[Any], key: list[object], extents: list[_Extent]) -> None:
    for value in values:
        kind = type(value)
        if kind is Tensor or (kind not in _NO_TENSORS and isinstance(value, Tensor)):
            address = value.data_ptr() if kind is Tensor or not is_wrapper(value) else None
            layout = _shared_layout(
                value.shape,
                value.stride(),
                value.dtype,
                value.device,
                value.requires_grad,
                None if address is None else address & 15,
            )
            if address is not None:
                extents.append((address, layout.span, len(key)))
            key.append(layout)
            if layout.is_spread and value.is_neg():
                key.append("negated")
        elif value is None:
            key.append(kind)
        elif kind is float:
            key += (kind, (value > 0,) if MIN_NORMAL <= abs(value) <= MAX_FINITE else value)
        elif kind is list or kind is tuple:
            key.append(len(value))
            _append(value, key, extents)
        else:
            key += (kind, value)


class _Layout:
    """Stands for all that describes a tensor, and is quick to hash and to compare."""

    def __init__(
        self, shape: torch.Size, strides: _Strides, dtype: torch.dtype, *_: object
    ) -> None:
        self.span = span(shape, strides, dtype)
        # No two values are neighbours, as in each part of a complex tensor.
        self.is_spread = not any(
            size > 1 and step == 1 for size, step in zip(shape, strides, strict=True)
        )


_shared_layout = functools.lru_cache(1 << 16)(_Layout)


def span(shape: torch.Size, strides: _Strides, dtype: torch.dtype) -> int:
    """The bytes from a tensor's first to its last, both included."""
    last = sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * dtype.itemsize


def is_wrapper(tensor: Tensor) -> bool:
    """Whether a subclass, such as DTensor, runs the tensor's ops. Its address may well be 0."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
