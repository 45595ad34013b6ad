"""Lays each written tensor of a call over each other one."""

import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

from tilewright._runtime.signature import span

# Fields that no user holds, and so that cannot overlap a user's tensor.
_PRIVATE = ("packed", "table", "order", "chunk_offsets", "chunk_indices", "sequence_count")


def written_fields(op, call):
    parameters = getattr(torch.ops.tilewright, op.name).default._schema.arguments
    fields = zip(call._fields, call, parameters, strict=False)
    return [name for name, value, parameter in fields if parameter.is_write and value is not None]


def assert_refused(op, call, backend, *, serve):
    """If `serve`, each pair is first served end to end, so that the op knows a like call."""
    pairs = list(_pairs(op, call))
    assert pairs
    for places in pairs:
        if serve:
            op(_side_by_side(call, places, lambda first: -(-first // 16) * 16)[0], backend)
        for distance in (lambda first: 16 * (first > 16), lambda first: (first - 1) // 16 * 16):
            overlapping, memory = _side_by_side(call, places, distance)
            before = memory.clone()
            with pytest.raises(ValueError, match=f"^{op.name}: .* must be apart from"):
                op(overlapping, backend)
            assert memory.equal(before)


def _pairs(op, call):
    """Each written tensor with each other one, as places among the call's leaves."""
    leaves = pytree.tree_leaves_with_path(call)
    names = {place: path[0].name for place, (path, x) in enumerate(leaves) if torch.is_tensor(x)}
    for first, second in itertools.permutations(names, 2):
        if names[first] in written_fields(op, call) and names[second] not in _PRIVATE:
            yield first, second


def _side_by_side(call, places, distance):
    """The call with two tensors in one buffer. `distance` gives the second's start, in bytes."""
    leaves, structure = pytree.tree_flatten(call)
    tensors = [leaves[place] for place in places]
    spans = [span(x.shape, x.stride(), x.dtype) for x in tensors]
    memory = tensors[0].new_zeros(16 * (sum(spans) // 16 + 3), dtype=torch.uint8)
    for place, x, start in zip(places, tensors, (0, distance(spans[0])), strict=True):
        view = memory.view(x.dtype).as_strided(x.shape, x.stride(), start // x.element_size())
        leaves[place] = view.copy_(x)
    return pytree.tree_unflatten(leaves, structure), memory
