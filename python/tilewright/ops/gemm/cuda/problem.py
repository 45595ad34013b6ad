"""A call as the CUDA kernels see it: a is [m, k], b is [n, k], and the two may change places."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._runtime import modes
from tilewright.ops.gemm import dtypes
from tilewright.ops.gemm.calls import (
    GemmCall,
    has_block_scales,
    matrix_strides,
    scale_strides,
    sizes_of,
)
from tilewright.ops.gemm.cuda.kernels import TYPES, Operands

NAMES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
}

_LONGEST_STRIDE = 1 << 39  # bytes: TMA's limit
_ANY_STRIDE = 16  # for an axis of one, where none is used


class Matrix(NamedTuple):
    type: str
    batch_stride: int
    row_stride: int
    column_stride: int
    is_aligned: bool  # its first value, to 16 bytes

    def transposed(self) -> "Matrix":
        return self._replace(row_stride=self.column_stride, column_stride=self.row_stride)

    @property
    def has_vector_rows(self) -> bool:
        """Whether each row is contiguous, and starts on 16 bytes."""
        steps = [stride * TYPES[self.type] for stride in (self.batch_stride, self.row_stride)]
        fits = all(step % 16 == 0 and step < _LONGEST_STRIDE for step in steps)
        return self.is_aligned and self.column_stride == 1 and self.row_stride > 0 and fits

    @property
    def has_vectors(self) -> bool:
        return self.has_vector_rows or self.transposed().has_vector_rows


class Problem(NamedTuple):
    batches: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    c: Matrix
    out: Matrix
    scale_strides: tuple[int, int]  # along m and along n
    accumulator: str
    is_exact_fp32: bool
    has_bias: bool = False
    has_c_or_activation: bool = False
    is_transposed: bool = False
    block_scales: tuple[Matrix, ...] = ()  # a's and b's, with steps as columns. Never transposed

    @property
    def has_block_scales(self) -> bool:
        return bool(self.block_scales)

    def transposed(self) -> "Problem":
        """out^T = b^T a^T."""
        return self._replace(
            m=self.n,
            n=self.m,
            a=self.b,
            b=self.a,
            c=self.c.transposed(),
            out=self.out.transposed(),
            scale_strides=(self.scale_strides[1], self.scale_strides[0]),
            is_transposed=not self.is_transposed,
        )

    @property
    def operands(self) -> Operands:
        return Operands(self.a.type, self.b.type, self.a.has_vector_rows, self.b.has_vector_rows)

    @property
    def suits_tensor_cores(self) -> bool:
        return self.a.has_vectors and self.b.has_vectors and not self.is_exact_fp32


def describe(call: GemmCall) -> Problem:
    batches, m, n, k = sizes_of(call)
    a, b, out = _matrix(call.a), _matrix(call.b).transposed(), _matrix(call.out)
    # In batch-invariant mode a lone row keeps its stride, or it could take another path than many.
    if not modes.batch_invariant:
        a, b = _without_idle_strides(a, batches, m), _without_idle_strides(b, batches, n)
    return Problem(
        *(batches, m, n, k),
        *(a, b, _c_matrix(call), out),
        scale_strides=scale_strides(call),
        accumulator=NAMES[dtypes.accumulator(call.a.dtype, call.b.dtype)],
        is_exact_fp32=call.a.dtype == torch.float32 and not call.allow_tf32,
        has_bias=call.bias is not None,
        has_c_or_activation=call.c is not None or bool(call.activation),
        block_scales=_block_scales(call),
    )


def _block_scales(call: GemmCall) -> tuple[Matrix, ...]:
    if call.scale_a is None or call.scale_b is None or not has_block_scales(call):
        return ()
    return _matrix(call.scale_a), _matrix(call.scale_b).transposed()


def widens_c(call: GemmCall) -> bool:
    """Whether the kernel reads a compact fp16 copy of c. Code for bytes there would spill."""
    return call.c is not None and call.c.itemsize == 1


def _c_matrix(call: GemmCall) -> Matrix:
    if widens_c(call):
        m, n = call.out.shape[-2:]
        return Matrix("f16", m * n, n, 1, is_aligned=True)
    return _matrix(call.out if call.c is None else call.c)


def _matrix(tensor: Tensor) -> Matrix:
    return Matrix(NAMES[tensor.dtype], *matrix_strides(tensor), tensor.data_ptr() % 16 == 0)


def _without_idle_strides(matrix: Matrix, batches: int, rows: int) -> Matrix:
    return matrix._replace(
        batch_stride=matrix.batch_stride if batches > 1 else 0,
        row_stride=_ANY_STRIDE if rows == 1 and matrix.column_stride == 1 else matrix.row_stride,
    )
