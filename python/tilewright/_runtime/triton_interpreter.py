"""Mends a fault of Triton's interpreter that stops our kernels."""

from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def keep_masks_boolean() -> None:
    """It gives a comparison of two scalars their type, so that a broadcast makes it an integer.

    Triton 3.9 refuses that as a mask, as in `(rows < size) & (slot >= 0)`.
    """
    splat = InterpreterBuilder.create_splat

    def create_splat(builder: Any, block_type: Any, scalar: Any) -> Any:
        if scalar.data.dtype == bool:
            scalar = TensorHandle(scalar.data, tl.int1)
        return splat(builder, block_type, scalar)

    InterpreterBuilder.create_splat = create_splat
