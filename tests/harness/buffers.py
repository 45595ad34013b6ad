"""Copies of tensors as views into larger buffers."""

from contextlib import contextmanager
from functools import partial

import torch
from torch.utils import _pytree as pytree

from tests.harness.compare import any_set, bits

LAYOUTS = (
    "compact",
    "fused",  # a slice of wider rows that keeps its 16-byte alignment
    "offset",  # compact, from one element past an aligned address
    "odd_rows",  # rows one element apart
    "stepped",  # every other element
    "transposed",  # the first axis is the fastest
)
_MARGIN = 256  # elements on either side
_NAN_BYTE = 0xFF  # NaN in every float type, and -1 in every signed integer
_FINITE_BYTE = 0x3C


class Guards:
    """Places tensors among marker bytes, and checks later that the markers survived."""

    def __init__(self):
        self._placed = []

    def place(self, tensor, layout="compact", *, written=False):
        """A view equal to `tensor`.

        It lies among NaN, which shows a stray read; or, if `written`, among finite values, which
        show a stray addition.
        """
        strides, room = _strides(tensor.shape, layout)
        marker = _FINITE_BYTE if written else _NAN_BYTE
        size = (room + 2 * _MARGIN) * tensor.element_size()
        buffer = torch.full((size,), marker, dtype=torch.uint8, device=tensor.device)
        start = _MARGIN + (layout == "offset")
        view = buffer.view(tensor.dtype).as_strided(tensor.shape, strides, start)
        self._placed.append((buffer, view, marker))
        return view.copy_(tensor)

    def assert_intact(self):
        __tracebackhide__ = True
        changes = [_changed_markers(*placed) for placed in self._placed]
        if not any_set(changes):
            return
        for changed, (_, view, _) in zip(changes, self._placed, strict=True):
            stray = changed.nonzero() - view.storage_offset()
            assert not len(stray), (
                f"{len(stray)} elements were written outside a {view.dtype} view of shape "
                f"{list(view.shape)} and strides {view.stride()}, the first at {int(stray[0])}"
            )


def map_tensors(place, inputs, written):
    """`inputs` with `place(name, tensor, written)` for each tensor, in lists too."""
    return {
        name: pytree.tree_map_only(
            torch.Tensor, partial(place, name, written=name in written), value
        )
        for name, value in inputs.items()
    }


@contextmanager
def among_guards(inputs, written, common="compact", **layouts):
    """Yields copies of `inputs` among markers, each in its own layout or else in the common one."""
    guards = Guards()

    def place(name, tensor, written):
        return guards.place(tensor, layouts.get(name, common), written=written)

    yield map_tensors(place, inputs, written)
    guards.assert_intact()


def far_apart(tensor, dim=0):
    """A view equal to `tensor` whose last index along `dim` starts 2^31 or more elements in.

    The memory in between is never touched. Use it with the `much_memory` fixture.
    """
    rows = tensor.movedim(dim, 0)
    stride = -(-(1 << 31) // ((len(rows) - 1) * 16)) * 16
    row = rows[0].contiguous()
    buffer = tensor.new_empty((len(rows) - 1) * stride + row.numel())
    return buffer.as_strided(rows.shape, (stride, *row.stride())).copy_(rows).movedim(0, dim)


def _changed_markers(buffer, view, marker):
    clean = bits(torch.full_like(buffer, marker).view(view.dtype))
    clean.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(bits(view))
    return clean != bits(buffer.view(view.dtype))


def _strides(shape, layout):
    """The strides of `layout`, and the elements that it spans."""
    assert layout in LAYOUTS
    axes = range(len(shape)) if layout == "transposed" else reversed(range(len(shape)))
    gap = {"fused": 32, "odd_rows": 1}.get(layout, 0)
    strides, step = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in axes:
        strides[axis] = step
        step, gap = step * max(shape[axis], 1) + gap, 0
    return strides, step
