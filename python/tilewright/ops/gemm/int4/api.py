"""The op behind `gemm(a, packed)`. docs/int4.md states its roundings and limits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.int4 import calls
from tilewright.ops.gemm.int4 import torch as pytorch
from tilewright.ops.gemm.int4.calls import Int4Call
from tilewright.ops.gemm.int4.cuda import launch as cuda
from tilewright.ops.gemm.int4.weights import Int4Weights

if TYPE_CHECKING:
    from tilewright.ops.gemm.int4.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.int4.triton.launch")


GEMM_INT4 = Op(
    "gemm_int4",
    Int4Call,
    "Tensor a, Tensor records, Tensor? order, Tensor(a!) out, Tensor? bias, "
    "SymInt k, SymInt n, int group, bool has_zeros, int activation",
    family="gemm",
    backends={"cuda": cuda.gemm, "triton": triton.gemm, "torch": pytorch.gemm},
    validate=calls.validate,
)

_check = Checker("gemm_int4")


def gemm(
    a: Tensor,
    b: Int4Weights,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    bias: Tensor | None,
    activation: int,
    backend: str | None,
) -> Tensor:
    if not isinstance(a, Tensor):
        _check.wrong_type("a", "a tensor", type(a).__name__)
    if a.dtype != b.dtype:
        _check.wrong_type("a", f"{b.dtype}, like the scales of b", a.dtype)
    if out is not None and not isinstance(out, Tensor):
        _check.wrong_type("out", "a tensor", type(out).__name__)
    if out is not None and out_dtype not in (None, out.dtype):
        _check.wrong_type("out_dtype", f"None or {out.dtype}, the dtype of out", repr(out_dtype))
    if a.dim() == 3:
        rows = gemm(
            a.flatten(0, 1),
            b,
            None,
            out_dtype if out is None else out.dtype,
            bias,
            activation,
            backend,
        )
        return _as_batch(rows.unflatten(0, a.shape[:2]), out)
    fields: list[Any] = [
        a,
        b.records,
        b.order,
        out,
        bias,
        *b.shape,
        b.group,
        b.has_zeros,
        activation,
    ]
    if out is None:
        return GEMM_INT4.into_new(fields, _allocate, out_dtype, backend)
    GEMM_INT4(Int4Call(*fields), backend)
    return out


def _allocate(call: Int4Call, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and dtype not in calls.OUT_DTYPES:
        _check.wrong_type("out_dtype", " or ".join(map(str, calls.OUT_DTYPES)), repr(dtype))
    return call.a.new_empty((*call.a.shape[:1], call.n), dtype=dtype)


def _as_batch(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    check = Checker("gemm_int4")
    check.tensor("the product", result, result.shape, [result.dtype])
    check.tensor("out", out, result.shape, [result.dtype], written=True)
    return out.copy_(result)
