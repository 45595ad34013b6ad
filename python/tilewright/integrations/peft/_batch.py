"""The rows of one call, and the plans that its layers share."""

from collections.abc import Sequence

import torch

from tilewright import LoraPlan

BASE = "__base__"


class Batch:
    """Which adapter each row takes. `adapters` lists them in the order of their slots."""

    def __init__(self, names: Sequence[str], backend: str | None) -> None:
        self.names = list(names)
        self.adapters = sorted(set(names) - {BASE})
        self.backend = backend
        self._plans: dict[tuple[int, torch.device], LoraPlan] = {}

    def plan(self, tokens: int, device: torch.device) -> LoraPlan:
        """The plan for `tokens` tokens, shared evenly among the rows.

        `generate` needs one for the prompt and one for all the steps after it.
        """
        plan = self._plans.get((tokens, device))
        if plan is None:
            slots = {name: slot for slot, name in enumerate(self.adapters)} | {BASE: -1}
            rows = torch.tensor([slots[n] for n in self.names], dtype=torch.int32, device="cpu")
            ids = rows[:, None].expand(-1, tokens // len(rows)).contiguous().view(-1)
            capacity = 1 << (tokens - 1).bit_length()  # few sizes, so few compiled variants
            plan = self._plans[tokens, device] = LoraPlan(len(self.adapters), capacity, device)
            plan.update(ids.to(device, non_blocking=True), backend=self.backend)
        return plan
