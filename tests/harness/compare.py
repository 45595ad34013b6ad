"""Comparisons that say where they failed."""

import torch
from torch.utils import _pytree as pytree

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    return tensor.view(_INTEGERS[tensor.element_size()])


def any_set(masks):
    """Reads back once for each device: a sync is slow on a GPU that many workers share."""
    return any(
        torch.stack([mask.any() for mask in masks if mask.device == device]).any()
        for device in {mask.device for mask in masks}
    )


def assert_same_bits(got, expected):
    """Tensors, alone or in lists and dicts, are identical: NaN equals NaN, and -0 is not 0."""
    __tracebackhide__ = True
    pairs = zip(pytree.tree_leaves_with_path(got), pytree.tree_leaves(expected), strict=True)
    checks = []
    for (path, one), other in pairs:
        if isinstance(other, torch.Tensor):
            name = pytree.keystr(path) or "the tensor"
            assert (one.shape, one.dtype) == (other.shape, other.dtype), name
            checks.append((bits(one) != bits(other), one, other, f"{name} has other bits"))
    if any_set([wrong for wrong, *_ in checks]):
        for check in checks:
            _assert_none(*check)


def assert_within(got, expected, bound):
    """|got - expected| <= bound, a number or a tensor. NaN and infinities must match exactly."""
    __tracebackhide__ = True
    assert got.shape == expected.shape
    got, expected = got.double(), expected.double()
    near = ((got - expected).abs() <= bound) & expected.isfinite()
    same = (got == expected) | (got.isnan() & expected.isnan())
    _assert_none(~(near | same), got, expected, "the error is past its bound")


def _assert_none(wrong, got, expected, problem):
    __tracebackhide__ = True
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{problem} in {len(places)} of {wrong.numel()} places, from {list(first)} to "
            f"{places[-1].tolist()}: first got {got[first].item()}, not {expected[first].item()}"
        )
