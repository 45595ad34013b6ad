"""Addressing that the indexer's kernels share.

`x_axis` is the stride of x along that axis. ALIGNED promises a unit stride along the last axis, and
rows that start and end on 16 bytes.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import tile


@triton.jit
def load_columns(rows, columns, column_stride, COUNT: tl.constexpr, ALIGNED: tl.constexpr):
    """A block of columns of rows that have COUNT, with zeros past their end."""
    pointers = tile(rows, columns, column_stride, ALIGNED)
    if COUNT > 0 and COUNT // columns.shape[0] * columns.shape[0] == COUNT:
        values = tl.load(pointers)
    else:
        values = tl.load(pointers, (columns < COUNT)[None, :], 0.0)
    return values


@triton.jit
def token_tile(index, tokens, TOKENS: tl.constexpr):
    """A tile's tokens, and which exist. The rest repeat the last, so that loads need no mask."""
    token = index * TOKENS + tl.arange(0, TOKENS)
    return tl.minimum(token, tokens - 1).to(tl.int64), token < tokens
