"""The multi-LoRA ops. docs/lora.md states their shapes, roundings and limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.lora import torch as pytorch
from tilewright.ops.lora import validate
from tilewright.ops.lora.calls import Apply, Expand, Shrink
from tilewright.ops.lora.cuda import launch as cuda
from tilewright.ops.lora.plan import LoraPlan

if TYPE_CHECKING:
    from tilewright.ops.lora.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.lora.triton.launch")

PLAN_ARGUMENTS = "Tensor table, int max_loras, int max_tokens, SymInt tokens"

SHRINK = Op(
    "lora_shrink",
    Shrink,
    f"Tensor x, Tensor[] a, Tensor(a!) hidden, {PLAN_ARGUMENTS}, float scale, "
    "Tensor? scales, Tensor? ranks",
    added=["bool packed=False"],
    family="lora",
    backends={"cuda": cuda.lora_shrink, "triton": triton.lora_shrink, "torch": pytorch.lora_shrink},
    may_idle=True,
    validate=validate.shrink,
)
EXPAND = Op(
    "lora_expand",
    Expand,
    f"Tensor hidden, Tensor[] b, Tensor(a!) y, {PLAN_ARGUMENTS}, int offset, "
    "bool accumulate, Tensor? ranks",
    family="lora",
    backends={"cuda": cuda.lora_expand, "triton": triton.lora_expand, "torch": pytorch.lora_expand},
    may_idle=True,
    validate=validate.expand,
)
APPLY = Op(
    "lora_apply",
    Apply,
    f"Tensor x, Tensor[] a, Tensor[] b, Tensor(a!) y, {PLAN_ARGUMENTS}, float scale, "
    "Tensor? scales, int offset, Tensor? ranks",
    added=["bool packed=False"],
    family="lora",
    backends={"cuda": cuda.lora_apply, "triton": triton.lora_apply, "torch": pytorch.lora_apply},
    may_idle=True,
    validate=validate.apply,
)


def lora_shrink(
    x: Tensor,
    a: Sequence[Tensor] | Tensor,
    hidden: Tensor,
    plan: LoraPlan,
    scale: float | Tensor = 1.0,
    *,
    ranks: Tensor | None = None,
    packed: bool = False,
    backend: str | None = None,
) -> None:
    """Overwrite `hidden[s, t]` with `scale * a[s][id] @ x[t]`, where id is token t's adapter.

    Base-model tokens, and columns past an adapter's entry in `ranks`, get zeros. If `packed`, `a`
    is one tensor [L, S * R, K], and slice s starts at its row `s * ranks[id]`, as in SGLang.
    """
    a = listed(a, packed)
    call = Shrink(x, a, hidden, *unpack(SHRINK.name, plan, x), *split_scale(scale), ranks, packed)
    SHRINK.unless(plan._idle, call, backend)


def lora_expand(
    hidden: Tensor,
    b: Sequence[Tensor],
    y: Tensor,
    plan: LoraPlan,
    offset: int = 0,
    accumulate: bool = True,
    *,
    ranks: Tensor | None = None,
    backend: str | None = None,
) -> None:
    """Add `b[s][id] @ hidden[s, t]` to slice s of `y[t]`, or overwrite it if not `accumulate`.

    Slices lie side by side from column `offset`. Base-model rows keep their bits.
    """
    call = Expand(hidden, b, y, *unpack(EXPAND.name, plan, y), offset, accumulate, ranks)
    EXPAND.unless(plan._idle, call, backend)


def lora_apply(
    x: Tensor,
    a: Sequence[Tensor] | Tensor,
    b: Sequence[Tensor],
    y: Tensor,
    plan: LoraPlan,
    scale: float | Tensor = 1.0,
    offset: int = 0,
    *,
    ranks: Tensor | None = None,
    packed: bool = False,
    backend: str | None = None,
) -> None:
    """Add `scale * b[s][id] @ a[s][id] @ x[t]` to slice s of `y[t]`: shrink, then expand."""
    a = listed(a, packed)
    call = Apply(
        x, a, b, y, *unpack(APPLY.name, plan, x), *split_scale(scale), offset, ranks, packed
    )
    APPLY.unless(plan._idle, call, backend)


def unpack(op: str, plan: LoraPlan, rows: Tensor) -> tuple[Tensor, int, int, int]:
    if not isinstance(plan, LoraPlan):
        Checker(op).wrong_type("plan", "a LoraPlan", type(plan).__name__)
    follows_rows = plan._idle is not None and isinstance(rows, Tensor) and rows.ndim
    tokens = rows.shape[0] if follows_rows else plan._tokens
    return plan._table, plan.max_loras, plan.max_tokens, tokens


def listed(a: Any, packed: bool) -> Sequence[Tensor]:
    tensors: Sequence[Tensor] = [a] if packed is True else a
    return tensors


def split_scale(scale: float | Tensor) -> tuple[float, Tensor | None]:
    if type(scale) is not float and isinstance(scale, Tensor):
        return 1.0, scale
    return scale, None
