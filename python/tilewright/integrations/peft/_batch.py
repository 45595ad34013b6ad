"""The rows of one call, and the plans that its layers share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright import LoraPlan, MoeLoraPlan, lora_apply, lora_linear
from tilewright.integrations.peft._stacks import Stacks

BASE = "__base__"
_MAX_KEPT = 64  # `generate` needs a few on each device for the prompt, and as many for the rest

Kept = TypeVar("Kept")


class Batch:
    """Which adapter each row takes. `adapters` lists them in the order of their slots.

    Tokens are shared evenly among the rows, in order.
    """

    def __init__(self, names: Sequence[str], backend: str | None) -> None:
        self.names = list(names)
        self.adapters = sorted(set(names) - {BASE})
        self.has_base = BASE in self.names
        self.backend = backend
        self._kept: dict[Hashable, Any] = {}

    def repeated(self, times: int) -> list[str]:
        return [name for name in self.names for _ in range(times)] if times != 1 else self.names

    def add_adapters(self, stacks: Stacks, x: Tensor, y: Tensor) -> None:
        """Add to `y`, which is contiguous, what each row's adapter makes of `x`."""
        stacks.fill(like=y)
        if x.dtype != y.dtype:  # under autocast
            x = x.to(y.dtype)
        rows = x.flatten(0, -2)
        lora_apply(
            rows,
            [stacks.a],
            [stacks.b],
            y.flatten(0, -2),
            self._keep(Batch._plan, rows.shape[0], y.device),
            stacks.scales,
            ranks=stacks.ranks,
            backend=self.backend,
        )

    def run_linear(self, stacks: Stacks, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The whole layer, with each row's adapter."""
        stacks.fill(like=x)
        rows = x.flatten(0, -2)
        y = lora_linear(
            rows,
            weight,
            [stacks.a],
            [stacks.b],
            self._keep(Batch._plan, rows.shape[0], x.device),
            stacks.scales,
            bias=bias,
            ranks=stacks.ranks,
            backend=self.backend,
        )
        return y.view(*x.shape[:-1], y.shape[1])

    def plan_experts(
        self, tokens: int, sources: Tensor, experts: Tensor, count: int
    ) -> MoeLoraPlan:
        """The plan for pairs of a token, of `tokens`, and an expert, of `count`."""
        plan = self._keep(Batch._experts_plan, sources.shape[0], count, sources.device)
        ids = self._keep(Batch._ids, tokens, sources.device)
        plan.update(ids.index_select(0, sources), experts.unsqueeze(1), backend=self.backend)
        return plan

    def _keep(self, make: Callable[..., Kept], *arguments: Hashable) -> Kept:
        kept: Kept | None = self._kept.get((make, arguments))
        if kept is None:
            if len(self._kept) >= _MAX_KEPT:
                self._kept.clear()
            kept = self._kept[make, arguments] = make(self, *arguments)
        return kept

    def _ids(self, tokens: int, device: torch.device) -> Tensor:
        slots = {name: slot for slot, name in enumerate(self.adapters)} | {BASE: -1}
        rows = torch.tensor([slots[n] for n in self.names], dtype=torch.int32, device="cpu")
        ids = rows[:, None].expand(-1, tokens // len(rows)).contiguous().view(-1)
        return ids.to(device, non_blocking=True)

    def _plan(self, tokens: int, device: torch.device) -> LoraPlan:
        plan = LoraPlan(len(self.adapters), _capacity(tokens), device)
        plan.update(self._ids(tokens, device), backend=self.backend)
        return plan

    def _experts_plan(self, pairs: int, experts: int, device: torch.device) -> MoeLoraPlan:
        return MoeLoraPlan(len(self.adapters), experts, _capacity(pairs), 1, device)


def _capacity(tokens: int) -> int:
    """Few sizes, so few compiled variants."""
    return 1 << (tokens - 1).bit_length()
