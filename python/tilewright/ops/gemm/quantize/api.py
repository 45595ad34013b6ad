"""The op that quantises activations. docs/block_fp8.md states its roundings."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.quantize import cuda, validate
from tilewright.ops.gemm.quantize import torch as pytorch
from tilewright.ops.gemm.quantize.calls import QuantizeCall

if TYPE_CHECKING:
    from tilewright.ops.gemm.quantize.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.quantize.triton.launch")

QUANTIZE = Op(
    "quantize_fp8",
    QuantizeCall,
    "Tensor x, Tensor(a!) codes, Tensor(b!) scales, int? group_size, bool power_of_two",
    family="gemm",
    backends={"cuda": cuda.quantize, "triton": triton.quantize, "torch": pytorch.quantize},
    validate=validate.quantize,
)


def quantize_fp8(
    x: Tensor,
    group_size: int | None = BLOCK,
    *,
    power_of_two: bool = False,
    codes: Tensor | None = None,
    scales: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns e4m3 `codes` and fp32 `scales`, which are `gemm`'s `a` and `scale_a` for `x`.

    `x` is [M, K], in bf16 or fp16. Each 128 values of a row share a scale, or the whole row does if
    `group_size` is None. A scale is its values' largest magnitude over 448, rounded up to a power
    of two if asked. Unless they are given, `codes` is row-major, and `scales`, [M, groups], is
    column-major with each column on 16 bytes, which `gemm` reads fastest.
    """
    try:  # it trusts its arguments, as the op checks them next
        m, k = x.shape
        if codes is None:
            codes = x.new_empty(m, k, dtype=torch.float8_e4m3fn)
        if scales is None:
            groups = 1 if group_size is None else k // BLOCK
            scales = x.new_empty_strided((m, groups), (1, (m + 3) // 4 * 4), dtype=torch.float32)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        validate.count_groups(Checker(QUANTIZE.name), x, group_size)
        raise
    QUANTIZE(QuantizeCall(x, codes, scales, group_size, power_of_two), backend)
    return codes, scales
