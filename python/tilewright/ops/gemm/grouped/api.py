"""The grouped GEMM. docs/grouped_gemm.md states its shapes, roundings and limits."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.grouped import cuda, validate
from tilewright.ops.gemm.grouped import torch as pytorch
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows

if TYPE_CHECKING:
    from tilewright.ops.gemm.grouped.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.grouped.triton.launch")

GROUPED_GEMM = Op(
    "grouped_gemm",
    GroupedCall,
    "Tensor a, Tensor b, Tensor offsets, Tensor(a!) out, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? gather, Tensor? scatter, Tensor? weights",
    family="gemm",
    backends={
        "cuda": cuda.grouped_gemm,
        "triton": triton.grouped_gemm,
        "torch": pytorch.grouped_gemm,
    },
    validate=validate.grouped_gemm,
    check_indices=validate.indices,
)


def grouped_gemm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    *,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    weights: Tensor | None = None,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`out[r] = a[r] @ b[e]` for each row r from `offsets[e]` up to `offsets[e + 1]`.

    `a` is [rows, K], `b` is [E, K, N], and `offsets` is [E + 1]. Operands are 16-bit, or e4m3 with
    block scales: `scale_a` [rows, K / 128] and `scale_b` [E, K / 128, ceil(N / 128)].

    With `gather`, row r is `a[gather[r]]`. With `scatter`, it goes to `out[scatter[r]]`. `weights`
    has an fp32 factor for each row of `out`. Rows of `out` that get no result keep their bits, and
    a new `out` has zeros there.
    """
    options = scale_a, scale_b, gather, scatter, weights
    if out is None:
        out = _new_result(GroupedCall(a, b, offsets, a, *options))
    GROUPED_GEMM(GroupedCall(a, b, offsets, out, *options), backend)
    return out


def _new_result(call: GroupedCall) -> Tensor:
    """Trusts the operands, as the op checks them next, and looks closer only if that fails."""
    try:
        dtype = torch.bfloat16 if call.a.dtype == validate.FP8 else call.a.dtype
        return call.a.new_zeros(count_rows(call), call.b.shape[2], dtype=dtype)
    except (AttributeError, LookupError, RuntimeError, TypeError):
        validate.operands(Checker(GROUPED_GEMM.name), call)
        raise
