"""Moves tiles between strided matrices and Triton kernels.

A matrix is the tuple (pointer, rows, columns, row stride, column stride). Its LAYOUT is a set of
flags. Any strides are right with or without BY_COLUMNS, which only sets the order of the accesses.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import aligned, multiple_of

BY_COLUMNS = 1  # neighbouring threads go down a column, not along a row
IN_VECTORS = 2  # a promise: those lines have unit stride, and start and end on 16 bytes

_BY_COLUMNS = tl.constexpr(BY_COLUMNS)
_IN_VECTORS = tl.constexpr(IN_VECTORS)


@triton.jit
def load(matrix, rows, columns, LAYOUT: tl.constexpr):
    """The tile at these indices, with zeros past the matrix's edges."""
    pointers, inside = _locate(matrix, rows, columns, LAYOUT)
    tile = tl.load(pointers, inside, 0.0)
    if _BY_COLUMNS & LAYOUT:
        tile = tile.T
    return tile


@triton.jit
def store(matrix, rows, columns, tile, LAYOUT: tl.constexpr):
    pointers, inside = _locate(matrix, rows, columns, LAYOUT)
    if _BY_COLUMNS & LAYOUT:
        tile = tile.T
    tl.store(pointers, tile, inside)


@triton.jit
def _locate(matrix, lines, places, LAYOUT: tl.constexpr):
    """Pointers and their mask, as [rows, columns], or the other way round if BY_COLUMNS."""
    start, line_count, length, line_stride, place_stride = matrix
    if _BY_COLUMNS & LAYOUT:
        lines, places = places, lines
        start, length, line_count, place_stride, line_stride = matrix
    starts = start + lines.to(tl.int64) * line_stride
    if _IN_VECTORS & LAYOUT:
        length = multiple_of(length, 128 // start.dtype.element_ty.primitive_bitwidth)
        pointers = aligned(starts, True)[:, None] + places[None, :]
    else:
        pointers = starts[:, None] + (places.to(tl.int64) * place_stride)[None, :]
    return pointers, (lines < line_count)[:, None] & (places < length)[None, :]
