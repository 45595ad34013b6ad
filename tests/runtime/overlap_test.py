"""Which views share memory, against a count of their bytes."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewright._runtime.overlap import overlap, overlaps_itself, same_view
from tilewright._runtime.signature import signature_of

MEMORY = torch.zeros(4096, dtype=torch.uint8)


@st.composite
def views(draw):
    dtype = draw(st.sampled_from([torch.int8, torch.float16, torch.float32]))
    axes = draw(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 12)), max_size=3))
    shape, strides = ([axis[part] for axis in axes] for part in range(2))
    return MEMORY.view(dtype).as_strided(shape, strides, draw(st.integers(0, 24)))


def bytes_of(view):
    size = view.element_size()
    for index in itertools.product(*map(range, view.shape)):
        element = view.storage_offset() + sum(map(int.__mul__, index, view.stride()))
        yield from range(element * size, (element + 1) * size)


@settings(max_examples=500)
@given(views(), views())
def test_two_views_overlap_just_if_they_share_a_byte(first, second):
    assert overlap(first, second) == bool(set(bytes_of(first)) & set(bytes_of(second)))


@settings(max_examples=500)
@given(views())
def test_a_view_overlaps_itself_just_if_a_byte_repeats(view):
    every = list(bytes_of(view))
    assert overlaps_itself(view) == (len(set(every)) < len(every))


@settings(max_examples=50)
@given(st.lists(views(), min_size=3, max_size=3))
def test_a_signature_settles_which_tensors_overlap(tensors):
    verdicts = {}
    for shifts in itertools.product(range(0, 64, 16), repeat=3):
        moved = [
            x.as_strided(x.shape, x.stride(), x.storage_offset() + shift // x.element_size())
            for x, shift in zip(tensors, shifts, strict=True)
        ]
        verdict = list(itertools.starmap(overlap, itertools.combinations(moved, 2)))
        assert verdicts.setdefault(signature_of(moved), verdict) == verdict


def test_one_memory_is_found_through_two_storages():
    x = torch.zeros(8)
    alias = torch.from_numpy(x.numpy()[4:])
    assert overlap(x, alias)
    assert not overlap(x[:4], alias)


@pytest.mark.parametrize("tokens", [2, 1000, 32769])
def test_the_layouts_of_engines_are_never_too_hard(tokens):
    qkv = torch.empty(tokens, 48, 128, dtype=torch.bfloat16)
    per_head = torch.empty(2, tokens, 8, 3, 64, dtype=torch.bfloat16)
    pages = torch.empty(tokens, 2, 8, 16, 32, dtype=torch.uint8).transpose(2, 3)
    gates = torch.empty(tokens, 64)
    for parts in (
        qkv.split([32, 8, 8], dim=1),
        per_head.unbind(3),
        pages.unbind(1),
        (gates[:, 0::2], gates[:, 1::2]),
        (qkv[0::2], qkv[1::2, :, ::3]),
    ):
        assert not any(map(overlaps_itself, parts))
        assert not any(itertools.starmap(overlap, itertools.combinations(parts, 2)))


def test_the_stride_of_an_axis_of_one_makes_no_other_view():
    x = torch.zeros(4, 4)
    assert same_view(x[:1], x.as_strided([1, 4], [9, 1]))
    assert not same_view(x, x.T)
    assert not same_view(x[:2], x[1:3])
