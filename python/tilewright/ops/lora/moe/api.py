"""Multi-LoRA on experts. docs/lora_moe.md states its shapes, roundings and limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.lora.api import split_scale
from tilewright.ops.lora.moe import cuda, validate
from tilewright.ops.lora.moe import torch as pytorch
from tilewright.ops.lora.moe.calls import Apply
from tilewright.ops.lora.moe.plan import PLAN_ARGUMENTS, MoeLoraPlan

if TYPE_CHECKING:
    from tilewright.ops.lora.moe.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.lora.moe.triton.launch")

APPLY = Op(
    "lora_moe_apply",
    Apply,
    f"Tensor x, Tensor[] a, Tensor[] b, Tensor(a!) y, Tensor table, {PLAN_ARGUMENTS}, "
    "SymInt tokens, float scale, Tensor? scales, int offset, Tensor? topk_weights, Tensor? ranks, "
    "bool accumulate",
    family="lora",
    backends={"cuda": cuda.apply, "triton": triton.apply, "torch": pytorch.apply},
    may_idle=True,
    validate=validate.apply,
)


def lora_moe_apply(
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    y: Tensor,
    plan: MoeLoraPlan,
    scale: float | Tensor = 1.0,
    offset: int = 0,
    *,
    topk_weights: Tensor | None = None,
    ranks: Tensor | None = None,
    accumulate: bool = True,
    backend: str | None = None,
) -> None:
    """Add `topk_weights[t, j] * scale * b[s][id, e] @ a[s][id, e] @ x` to slice s of `y[t, j]`.

    Token t has adapter id, and e is its expert number j. `x` is [T, K] or [T, top_k, K]. Without
    `accumulate` the slice is overwritten. Either way, the rows of padding keep their bits.
    """
    if not isinstance(plan, MoeLoraPlan):
        Checker(APPLY.name).wrong_type("plan", "a MoeLoraPlan", type(plan).__name__)
    follows_rows = plan._idle is not None and isinstance(x, Tensor) and x.ndim
    tokens = x.shape[0] if follows_rows else plan._tokens
    number, scales = split_scale(scale)
    planned = plan._table, *plan._sizes, tokens
    call = Apply(x, a, b, y, *planned, number, scales, offset, topk_weights, ranks, accumulate)
    APPLY.unless(plan._idle, call, backend)
