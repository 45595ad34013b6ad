"""Which adapter each token takes, for calls whose number of rows is not known beforehand.

vLLM maps a step's tokens first, and then pads the batch to the size of a CUDA graph. It also traces
a model once and drops the guards. So nothing that changes from step to step is a Python value
here, and whatever depends on the step is decided inside registered ops, which tracing leaves shut.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright.lora import _validate
from tilewright.lora._calls import Apply, Expand, Shrink, Update
from tilewright.lora._table import TILE_FIELDS, TILE_SIZES, Layout
from tilewright.lora.api import APPLY, EXPAND, SHRINK
from tilewright.lora.plan import UPDATE, LoraPlan

_Weights = Sequence[Tensor]
_Plan = tuple[Tensor, int, int, int]  # as the LoRA ops take it
_ROUTE = "Tensor table, Tensor step, int max_loras, int max_tokens, str? backend"

_library = torch.library.Library("tilewright", "FRAGMENT")


class Routing:
    """A plan whose ops take any number of rows. Those past the last update's ids are padding."""

    def __init__(
        self, max_loras: int, max_tokens: int, device: torch.device | str, backend: str | None
    ) -> None:
        self._plan = LoraPlan(max_loras, max_tokens, device)
        self._backend = backend
        layout = Layout(max_loras, max_tokens)
        with torch.inference_mode(False):
            # No tiles, and every token in its own place with no adapter. Base tokens sort last, so
            # an update on top of this leaves a table that is right for every longer batch too.
            self._blank = torch.zeros_like(self._plan._table)
            self._blank[layout.tiles(TILE_SIZES[0]) : layout.ids : TILE_FIELDS] = -1
            self._blank[layout.ids : layout.order] = -1
            self._blank[layout.order :] = torch.arange(max_tokens, device=device)
            # How many ids the last update had, or 0 if none of them named an adapter.
            self._step = torch.zeros((), dtype=torch.int64, device="cpu")

    def update(self, ids: Tensor, *, any_adapter: bool = True) -> None:
        """Without `any_adapter`, calls launch nothing: vLLM captures lighter graphs that way."""
        plan = self._plan
        call = Update(ids, plan._table, plan.max_loras, plan.max_tokens)
        _validate.update(Checker(UPDATE.name), call)  # before the last mapping is lost
        plan._table.copy_(self._blank)
        plan.update(ids, backend=self._backend)
        self._step.fill_(len(ids) if any_adapter else 0)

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
        return plan._table, self._step, plan.max_loras, plan.max_tokens, self._backend


def _plan_for(
    rows: int, table: Tensor, step: Tensor, max_loras: int, max_tokens: int, backend: str | None
) -> _Plan | None:
    """None if there is nothing to do."""
    mapped = int(step)
    if mapped == 0 or rows == 0:
        return None
    if rows < mapped:  # the table's tiles would reach past the last row
        plan = LoraPlan(max_loras, max_tokens, table.device)
        plan.update(_ids(table, max_loras, max_tokens, rows), backend=backend)
        table = plan._table
    return table, max_loras, max_tokens, rows


def _ids(table: Tensor, max_loras: int, max_tokens: int, rows: int) -> Tensor:
    return table.narrow(0, Layout(max_loras, max_tokens).ids, rows)


def _registered(arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def register(function: Callable[..., None]) -> Callable[..., None]:
        name = f"vllm_lora{function.__name__}"
        _library.define(f"{name}({arguments}, {_ROUTE}) -> ()")
        _library.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"tilewright::{name}", lambda *_: None, lib=_library)
        return function

    return register


@_registered("Tensor x, Tensor[] a, Tensor(a!) hidden, float scale")
def _shrink(x: Tensor, a: _Weights, hidden: Tensor, scale: float, *route: Any) -> None:
    if plan := _plan_for(x.shape[0], *route):
        SHRINK(Shrink(x, a, hidden, *plan, scale, None, None), route[-1])
        # Padding lies in no tile, so the kernels have not cleared it. A graph may replay with any.
        if x.shape[0] > int(route[1]) or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            hidden.masked_fill_(_ids(*plan)[:, None] < 0, 0)


@_registered("Tensor hidden, Tensor[] b, Tensor(a!) y, int offset, bool accumulate, Tensor? ranks")
def _expand(
    hidden: Tensor,
    b: _Weights,
    y: Tensor,
    offset: int,
    accumulate: bool,
    ranks: Tensor | None,
    *route: Any,
) -> None:
    if plan := _plan_for(y.shape[0], *route):
        EXPAND(Expand(hidden, b, y, *plan, offset, accumulate, ranks), route[-1])


@_registered("Tensor x, Tensor[] a, Tensor[] b, Tensor(a!) y, float scale, Tensor? ranks")
def _apply(
    x: Tensor, a: _Weights, b: _Weights, y: Tensor, scale: float, ranks: Tensor | None, *route: Any
) -> None:
    if plan := _plan_for(x.shape[0], *route):
        APPLY(Apply(x, a, b, y, *plan, scale, None, 0, ranks), route[-1])
