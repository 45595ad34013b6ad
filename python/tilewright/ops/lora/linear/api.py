"""A linear layer with its adapters. docs/lora_linear.md states its roundings and limits."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.api import GEMM
from tilewright.ops.lora.api import APPLY, PLAN_ARGUMENTS, listed, split_scale, unpack
from tilewright.ops.lora.linear import validate
from tilewright.ops.lora.linear.calls import Linear, gemm_of, in_turn
from tilewright.ops.lora.linear.cuda import launch as cuda
from tilewright.ops.lora.plan import LoraPlan

LINEAR = Op(
    "lora_linear",
    Linear,
    f"Tensor x, Tensor[] a, Tensor[] b, Tensor(a!) out, {PLAN_ARGUMENTS}, float scale, "
    "Tensor? scales, Tensor? ranks, bool packed, Tensor weight, Tensor? bias",
    family="lora",
    backends={
        "cuda": cuda.lora_linear,
        "triton": in_turn(GEMM.backends["triton"], APPLY.backends["triton"]),
        "torch": in_turn(GEMM.backends["torch"], APPLY.backends["torch"]),
    },
    may_idle=True,
    when_idle=lambda call, backend: _bare(call, backend),
    validate=validate.linear,
)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    a: Sequence[Tensor] | Tensor,
    b: Sequence[Tensor],
    plan: LoraPlan,
    scale: float | Tensor = 1.0,
    *,
    bias: Tensor | None = None,
    ranks: Tensor | None = None,
    packed: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, plus what `lora_apply` would add. `weight` is [sum of N, K].

    Base-model tokens, and all tokens while the plan is idle, get the bare layer.
    """
    fields: list[Any] = [x, listed(a, packed), b, out, *unpack(LINEAR.name, plan, x)]
    fields += *split_scale(scale), ranks, packed, weight, bias
    if out is None and plan._idle is None:
        return LINEAR.into_new(fields, _allocate, None, backend)
    call = Linear(*fields)
    if out is None:
        call = call._replace(out=_allocate(call))
    LINEAR.unless(plan._idle, call, backend)
    return call.out


def _bare(call: Linear, backend: str | None) -> None:
    """Only the GEMM checks the call, but an error names this op and its arguments."""
    try:
        if any(one is not None and one.dtype != call.x.dtype for one in (call.out, call.bias)):
            raise TypeError("the GEMM takes more dtypes than this op")
        GEMM(gemm_of(call), backend)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        check = Checker(LINEAR.name)
        check.backend(backend)
        validate.linear(check, call)
        raise


def _allocate(call: Linear, dtype: object = None) -> Tensor:
    """Trusts the operands, as the op checks them next, and looks closer only if that fails."""
    try:
        return call.x.new_empty(call.x.shape[0], call.weight.shape[0])
    except (AttributeError, IndexError):
        validate.operands(Checker(LINEAR.name), call)
        raise
