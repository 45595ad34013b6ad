"""The arguments of `gemm` as back ends get them, in the registered op's order.

Tensors are as the user gave them. `out` is 3-D if `a` or `b` is, and a 2-D operand then serves
every product of the batch. `c` has the shape and dtype of `out`, and is None whenever `beta` is 0.
With an int32 `out`, `alpha` and `beta` are whole and fit an int32.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from tilewright.ops.gemm import block_scales
from tilewright.ops.gemm.config import GemmConfig, decode

ACTIVATIONS = (None, "relu", "gelu", "silu")


class GemmCall(NamedTuple):
    a: Tensor
    b: Tensor
    c: Tensor | None
    out: Tensor
    scale_a: Tensor | None
    scale_b: Tensor | None
    bias: Tensor | None
    alpha: float
    beta: float
    activation: int  # an index into ACTIVATIONS
    allow_tf32: bool
    config: Sequence[int] | None  # GemmConfig.code


def activation_of(call: GemmCall) -> str | None:
    return ACTIVATIONS[call.activation]


def config_of(call: GemmCall) -> GemmConfig | None:
    return None if call.config is None else decode(call.config)


def sizes_of(call: GemmCall) -> tuple[int, int, int, int]:
    """(batch, m, n, k), with a batch of 1 for plain matrices."""
    *batch, m, n = call.out.shape
    return batch[0] if batch else 1, m, n, call.a.shape[-1]


def matrix_strides(matrix: Tensor) -> tuple[int, int, int]:
    """From one matrix of the batch to the next (0 if there is one for all), one row, one column."""
    *batch, row, column = matrix.stride()
    return batch[0] if batch else 0, row, column


def has_block_scales(call: GemmCall) -> bool:
    return block_scales.are_meant((call.scale_a, call.scale_b), *sizes_of(call)[1:])


def scale_strides(call: GemmCall) -> tuple[int, int]:
    """Of `scale_a` along M and of `scale_b` along N: 0 for one value, or for none."""

    def along(scale: Tensor | None, axis: int) -> int:
        return 0 if scale is None or scale.numel() == 1 else scale.stride(axis)

    return along(call.scale_a, 0), along(call.scale_b, 1)
