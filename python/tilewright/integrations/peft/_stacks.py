"""One layer's adapters, stacked as the ops take them."""

import torch
from torch import Tensor

from tilewright.integrations.peft._adapters import Adapters
from tilewright.integrations.peft._copy import Copy, Load, upload

_RANK_MULTIPLE = 8  # keeps the rows of b on 16-byte boundaries


class Stacks:
    """The memory is kept from call to call while the adapters' ranks and scales stay the same.

    With `experts`, `a` and `b` have an axis of that length after the slots'. Once the layer has
    run, there is a `load`, and it must be copied before each later call of the model.
    """

    adapters: Adapters
    a: Tensor
    b: Tensor
    ranks: Tensor
    scales: Tensor

    def __init__(self, experts: int | None = None) -> None:
        self.experts = experts
        self.load: Load | None = None
        self._kind: tuple[torch.dtype, torch.device] | None = None
        self._layout: object = None

    def assign(self, adapters: Adapters, slots: int) -> None:
        """Take these adapters, at the last dtype and device. The other slots get rank 0."""
        self.adapters, self._slots, self.load = adapters, slots, None
        kind, self._kind = self._kind, None
        if kind and adapters.slots:
            self._arrange(*kind)

    def fill(self, like: Tensor) -> None:
        """Hold the adapters at the dtype and device of `like`, unless that is so already."""
        if (like.dtype, like.device) != self._kind:
            Copy([self._arrange(like.dtype, like.device)])()

    def _arrange(self, dtype: torch.dtype, device: torch.device) -> Load:
        adapters = self.adapters
        weights = adapters.a + adapters.b
        shapes = [weight.shape for weight in weights]
        narrows = dtype == torch.float16 and any(weight.dtype != dtype for weight in weights)
        layout = (self._slots, dtype, device, adapters.slots, adapters.scales, shapes, narrows)
        if layout != self._layout:
            self._layout = self._kind = self.load = None
            with torch.inference_mode(False):  # so that later calls may be in either mode
                self._allocate(dtype, device)
                self._own_scales = self.scales.clone() if narrows else None
            self._layout = layout
        self._kind = (dtype, device)
        self.load = Load(adapters, self._places, self.scales, self._own_scales)
        return self.load

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        adapters = self.adapters
        ranks, scales = [0] * self._slots, [0.0] * self._slots
        for slot, scale, a in zip(adapters.slots, adapters.scales, adapters.a, strict=True):
            ranks[slot], scales[slot] = a.shape[0] // (self.experts or 1), scale
        rank = -(-max(ranks) // _RANK_MULTIPLE) * _RANK_MULTIPLE
        k, width = adapters.a[0].shape[1], adapters.b[0].shape[0]
        leading = (self._slots, self.experts) if self.experts else (self._slots,)
        self.a = torch.empty(*leading, rank, k, dtype=dtype, device=device)
        self.b = torch.empty(*leading, width, rank, dtype=dtype, device=device)
        self.ranks = upload(ranks, torch.int32, device)
        self.scales = upload(scales, torch.float32, device)
        downs, ups = list(self.a.unbind()), list(self.b.unbind())
        for slot in adapters.slots:
            if ranks[slot] < rank:
                downs[slot] = downs[slot].narrow(-2, 0, ranks[slot])
            if self.experts:  # PEFT keeps their A as [E * r, K], and their B as [N, r * E]
                ups[slot] = ups[slot].narrow(-1, 0, ranks[slot]).permute(1, 2, 0)
        self._places = [side[slot] for side in (downs, ups) for slot in adapters.slots]
