"""Which adapter each token takes, for calls whose number of rows is not known beforehand.

vLLM maps a step's tokens first, and then runs more rows than that, to fill a CUDA graph, or fewer,
in a drafter. It also traces a model once and drops the guards. So nothing that changes from step to
step is a Python value here, and whatever depends on the step is decided inside registered ops,
which tracing leaves shut.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import mutating_op
from tilewright.ops.lora.api import APPLY, EXPAND, SHRINK
from tilewright.ops.lora.calls import Apply, Expand, Shrink
from tilewright.ops.lora.plan import LoraPlan

_Weights = Sequence[Tensor]
_ROUTE = "Tensor idle, Tensor table, int max_loras, int max_tokens, str? backend"


class Routing:
    """A plan whose ops take any number of rows. Those past the last update's ids are padding."""

    def __init__(
        self, max_loras: int, max_tokens: int, device: torch.device | str, backend: str | None
    ) -> None:
        self._plan = LoraPlan(max_loras, max_tokens, device)
        self._backend = backend
        # False at first: a graph that is captured before any update must hold the kernels.
        with torch.inference_mode(False):
            self._idle = torch.zeros((), dtype=torch.bool, device="cpu")

    @property
    def idle(self) -> bool:
        return bool(self._idle)

    def update(self, ids: Tensor, *, idle: bool = False) -> None:
        """While `idle`, calls launch nothing: vLLM captures its graphs for no adapter that way."""
        self._plan.update(ids, backend=self._backend)
        self._idle.fill_(idle)

    def shrink(self, x: Tensor, a: _Weights, hidden: Tensor, scale: float) -> None:
        op = torch.ops.tilewright.vllm_lora_shrink if torch.compiler.is_compiling() else _shrink
        op(x, a, hidden, scale, *self._route())

    def expand(
        self,
        hidden: Tensor,
        b: _Weights,
        y: Tensor,
        offset: int,
        accumulate: bool,
        ranks: Tensor | None = None,
    ) -> None:
        op = torch.ops.tilewright.vllm_lora_expand if torch.compiler.is_compiling() else _expand
        op(hidden, b, y, offset, accumulate, ranks, *self._route())

    def apply(
        self, x: Tensor, a: _Weights, b: _Weights, y: Tensor, scale: float, ranks: Tensor | None
    ) -> None:
        op = torch.ops.tilewright.vllm_lora_apply if torch.compiler.is_compiling() else _apply
        op(x, a, b, y, scale, ranks, *self._route())

    def _route(self) -> tuple[Tensor, Tensor, int, int, str | None]:
        plan = self._plan
        return self._idle, plan._table, plan.max_loras, plan.max_tokens, self._backend


def _registered(arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = f"vllm_lora{function.__name__}"
        mutating_op.register(name, f"{arguments}, {_ROUTE}", function, lambda *_: None)
        return function

    return register


@_registered("Tensor x, Tensor[] a, Tensor(a!) hidden, float scale")
def _shrink(
    x: Tensor, a: _Weights, hidden: Tensor, scale: float, idle: Tensor, *route: Any
) -> None:
    if not idle:
        *plan, backend = route
        SHRINK(Shrink._make((x, a, hidden, *plan, x.shape[0], scale, None, None)), backend)


@_registered("Tensor hidden, Tensor[] b, Tensor(a!) y, int offset, bool accumulate, Tensor? ranks")
def _expand(
    hidden: Tensor,
    b: _Weights,
    y: Tensor,
    offset: int,
    accumulate: bool,
    ranks: Tensor | None,
    idle: Tensor,
    *route: Any,
) -> None:
    if not idle:
        *plan, backend = route
        EXPAND(Expand._make((hidden, b, y, *plan, y.shape[0], offset, accumulate, ranks)), backend)


@_registered("Tensor x, Tensor[] a, Tensor[] b, Tensor(a!) y, float scale, Tensor? ranks")
def _apply(
    x: Tensor,
    a: _Weights,
    b: _Weights,
    y: Tensor,
    scale: float,
    ranks: Tensor | None,
    idle: Tensor,
    *route: Any,
) -> None:
    if not idle:
        *plan, backend = route
        APPLY(Apply._make((x, a, b, y, *plan, x.shape[0], scale, None, 0, ranks)), backend)
