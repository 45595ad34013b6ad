"""The GEMM op. docs/gemm.md states its types, roundings and limits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm import torch as pytorch
from tilewright.ops.gemm import validate
from tilewright.ops.gemm.calls import ACTIVATIONS, GemmCall
from tilewright.ops.gemm.config import GemmConfig
from tilewright.ops.gemm.cuda import launch as cuda
from tilewright.ops.gemm.dtypes import DEFAULT_OUTPUT
from tilewright.ops.gemm.int4 import api as int4
from tilewright.ops.gemm.int4.weights import Int4Weights

if TYPE_CHECKING:
    from tilewright.ops.gemm.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.triton.launch")

GEMM = Op(
    "gemm",
    GemmCall,
    "Tensor a, Tensor b, Tensor? c, Tensor(a!) out, Tensor? scale_a, Tensor? scale_b, "
    "Tensor? bias, float alpha, float beta, int activation, bool allow_tf32, int[]? config",
    family="gemm",
    backends={"cuda": cuda.gemm, "triton": triton.gemm, "torch": pytorch.gemm},
    validate=validate.gemm,
)

# For what the op's own checks cannot see: arguments that are not passed on as they came.
_check = Checker("gemm")


def gemm(
    a: Tensor,
    b: Tensor | Int4Weights,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
    allow_tf32: bool = False,
    config: GemmConfig | None = None,
    backend: str | None = None,
) -> Tensor:
    """`activation(alpha * scale_a * scale_b * (a @ b) + beta * c + bias)`, rounded once.

    `a` is [M, K] or [batch, M, K] and `b` is [K, N] or [batch, K, N], with any strides. The result
    goes to `out`, or to a new row-major tensor of `out_dtype`: by default the wider operand's, bf16
    for two fp8 operands and int32 for two integer ones. `c` has the result's shape and dtype, may
    be `out`, and is ignored when `beta` is 0.

    `scale_a` is an fp32 tensor of one value or [M, 1], `scale_b` of one value or [1, N], and `bias`
    is [N]. `activation` is None, "relu", "gelu" or "silu". An int32 result takes whole `alpha` and
    `beta`, and no scales or activation. `allow_tf32` lets fp32 operands lose all but 10 bits of
    their fractions, for speed. `config` pins a CUDA kernel.

    With `Int4Weights` as `b`, there is no `c`, `alpha`, scale or `config`.
    """
    if type(alpha) is not float or type(beta) is not float:
        _check.number("alpha", alpha, wide=True)
        _check.number("beta", beta, wide=True)
        alpha, beta = float(alpha), float(beta)
    if beta == 0:
        c = None
    if activation not in ACTIVATIONS:
        _check.wrong_value("activation", "None, 'relu', 'gelu' or 'silu'", repr(activation))
    if config is not None and not isinstance(config, GemmConfig):
        _check.wrong_type("config", "a GemmConfig or None", type(config).__name__)
    if isinstance(b, Int4Weights):
        if alpha != 1 or beta or scale_a is not None or scale_b is not None or config is not None:
            _check.wrong_value(
                "alpha, beta, scale_a, scale_b and config",
                "left out with Int4Weights",
                "one of them",
            )
        return int4.gemm(a, b, out, out_dtype, bias, ACTIVATIONS.index(activation), backend)
    if out is not None:
        _check_out(out, out_dtype)
    fields: list[Any] = [
        a,
        b,
        c,
        out,
        scale_a,
        scale_b,
        bias,
        alpha,
        beta,
        ACTIVATIONS.index(activation),
        allow_tf32,
        None if config is None else config.code,
    ]
    if out is None:
        return GEMM.into_new(fields, _allocate, out_dtype, backend)
    GEMM(GemmCall(*fields), backend)
    return out


def _allocate(call: GemmCall, dtype: torch.dtype | None) -> Tensor:
    """Trusts the operands, as the op checks them next, and looks closer only if that fails."""
    a, b = call.a, call.b
    try:
        left, right = a.shape, b.shape
        if dtype is None:
            dtype = DEFAULT_OUTPUT[a.dtype, b.dtype]
        if len(left) == len(right) == 2:
            return a.new_empty(left[0], right[1], dtype=dtype)
        batch = left[0] if len(left) > 2 else right[0]
        return a.new_empty(batch, left[-2], right[-1], dtype=dtype)
    except (AttributeError, LookupError, RuntimeError, TypeError) as error:
        failure = error
    check = Checker("gemm")
    validate.operands(check, a, b)
    validate.out_dtype(check, dtype, a, b)
    raise failure


def _check_out(out: Tensor, dtype: torch.dtype | None) -> None:
    if not isinstance(out, Tensor):
        _check.wrong_type("out", "a tensor", type(out).__name__)
    if dtype is not None and dtype != out.dtype:
        _check.wrong_type("out_dtype", f"None or {out.dtype}, the dtype of out", repr(dtype))
