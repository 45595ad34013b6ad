"""One layer's adapters, stacked as `lora_apply` takes them.

The weights are copied in afresh for every call of the model. No cheaper scheme is safe: a write
through `.data`, which is how PEFT swaps an adapter, leaves no trace on the parameter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_RANK_MULTIPLE = 8  # keeps the rows of b on 16-byte boundaries


class Adapter(NamedTuple):
    slot: int
    a: Tensor
    b: Tensor
    scale: float


class Stacks:
    """The memory is kept from call to call while the adapters' ranks and scales stay the same."""

    a: Tensor
    b: Tensor
    ranks: Tensor
    scales: Tensor

    def __init__(self) -> None:
        self._layout: object = None
        self._a_slots: list[Tensor] = []
        self._b_slots: list[Tensor] = []

    def fill(self, adapters: Sequence[Adapter], slots: int, like: Tensor) -> None:
        """Copy `adapters` in, at the dtype and device of `like`. Other slots get rank 0."""
        shapes = [(slot, a.shape, b.shape, scale) for slot, a, b, scale in adapters]
        layout = (slots, like.dtype, like.device, shapes)
        if layout != self._layout:
            self._layout = None
            with torch.inference_mode(False):  # so that later calls may be in either mode
                self._allocate(adapters, slots, like.dtype, like.device)
            self._layout = layout
        torch._foreach_copy_(self._a_slots, [adapter.a for adapter in adapters])
        torch._foreach_copy_(self._b_slots, [adapter.b for adapter in adapters])

    def _allocate(
        self, adapters: Sequence[Adapter], slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        ranks, scales = [0] * slots, [0.0] * slots
        for slot, a, _, scale in adapters:
            ranks[slot], scales[slot] = a.shape[0], scale
        rank = -(-max(ranks) // _RANK_MULTIPLE) * _RANK_MULTIPLE
        depth, width = adapters[0].a.shape[1], adapters[0].b.shape[0]
        self.a = torch.empty(slots, rank, depth, dtype=dtype, device=device)
        self.b = torch.empty(slots, width, rank, dtype=dtype, device=device)
        self.ranks = _upload(ranks, torch.int32, device)
        self.scales = _upload(scales, torch.float32, device)
        self._a_slots = [self.a[slot, : ranks[slot]] for slot, *_ in adapters]
        self._b_slots = [self.b[slot, :, : ranks[slot]] for slot, *_ in adapters]


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the stream."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
