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
from tilewright.ops.gemm.quantize.calls import QuantizeCall, new_scales

if TYPE_CHECKING:
    from tilewright.ops.gemm.quantize.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.quantize.triton.launch")

QUANTIZE = Op(
    "quantize_fp8",
    QuantizeCall,
    "Tensor x, Tensor(a!) codes, Tensor(b!) scales, int? group_size, bool power_of_two",
    added=["str? activation=None", "Tensor? live_rows=None", "Tensor? scatter=None"],
    family="gemm",
    backends={"cuda": cuda.quantize, "triton": triton.quantize, "torch": pytorch.quantize},
    validate=validate.quantize,
    check_indices=validate.indices,
)


def quantize_fp8(
    x: Tensor,
    group_size: int | None = BLOCK,
    *,
    power_of_two: bool = False,
    activation: str | None = None,
    live_rows: Tensor | None = None,
    scatter: Tensor | None = None,
    codes: Tensor | None = None,
    scales: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns e4m3 `codes` and fp32 `scales`, which are `gemm`'s `a` and `scale_a` for `x`.

    `x` is [M, K], in bf16 or fp16. Each 128 values of a row share a scale, or the whole row does if
    `group_size` is None. A scale is its values' largest magnitude over 448, rounded up to a power
    of two if asked. Unless they are given, `codes` is row-major, and `scales`, [M, groups], is
    column-major with each column on 16 bytes, which `gemm` reads fastest.

    For experts: `activation` and `live_rows` first do what they do in `gated_activation`. With
    `scatter`, [M, copies], row r goes to each row `scatter[r, j]` of the results, and new ones have
    M * copies rows. Rows that get nothing keep their bits, which are zeros in new results.
    """
    options = group_size, power_of_two, activation, live_rows, scatter
    try:  # it trusts its arguments, as the op checks them next
        m, k = x.shape
        m, k = m if scatter is None else scatter.numel(), k if activation is None else k // 2
        has_gaps = live_rows is not None or scatter is not None
        if codes is None:
            codes = (x.new_zeros if has_gaps else x.new_empty)(m, k, dtype=torch.float8_e4m3fn)
        elif has_gaps:
            m = codes.shape[0]
        if scales is None:
            scales = new_scales(x, m, 1 if group_size is None else k // BLOCK)
            if has_gaps:
                scales.zero_()
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        validate.quantize(Checker(QUANTIZE.name), QuantizeCall(x, codes, scales, *options))  # type: ignore[arg-type]
        raise
    QUANTIZE(QuantizeCall(x, codes, scales, *options), backend)
    return codes, scales
