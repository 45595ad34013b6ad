"""One layer's adapters, stacked as `lora_apply` takes them.

The weights are copied in afresh for every call of the model. No cheaper scheme is safe: a write
through `.data`, which is how PEFT swaps an adapter, leaves no trace on the parameter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_RANK_MULTIPLE = 8  # keeps the rows of b on 16-byte boundaries
_FP16_PEAK = 2.0**14  # the largest power of two whose double fits fp16
_MIN_PEAK = 2.0**-36  # keeps the product of two units and a scale within fp32
_EXPONENT_BITS = 0x7F800000


class Adapters(NamedTuple):
    """Parallel lists, with an entry for each adapter."""

    slots: list[int]
    scales: list[float]
    a: list[Tensor]
    b: list[Tensor]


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
        self._dense = True

    @property
    def filled(self) -> bool:
        return self._layout is not None

    def fill(self, adapters: Adapters, slots: int, like: Tensor) -> None:
        """Copy `adapters` in, at the dtype and device of `like`. Other slots get rank 0."""
        weights = adapters.a + adapters.b
        shapes = [weight.shape for weight in weights]
        narrows = like.dtype == torch.float16 and any(w.dtype != like.dtype for w in weights)
        layout = (slots, like.dtype, like.device, adapters.slots, adapters.scales, shapes, narrows)
        if layout != self._layout:
            self._layout = None
            with torch.inference_mode(False):  # so that later calls may be in either mode
                self._allocate(adapters, slots, like.dtype, like.device)
            self._layout = layout
        if narrows:
            weights = self._fit_to_fp16(weights)
        # A list is copied in one launch only if every destination is dense.
        if self._dense:
            torch._foreach_copy_(self._a_slots + self._b_slots, weights)
        else:
            torch._foreach_copy_(self._a_slots, weights[: len(adapters.a)])
            torch._foreach_copy_(self._b_slots, weights[len(adapters.a) :])

    def _fit_to_fp16(self, weights: list[Tensor]) -> list[Tensor]:
        """Move each matrix to the top of fp16's range by a power of two, which `scales` undoes."""
        weights = [weight.to(self.a.device, torch.float32) for weight in weights]
        peaks = torch.stack(torch._foreach_norm(weights, torch.inf)).clamp_(min=_MIN_PEAK)
        units = (peaks.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / _FP16_PEAK
        a_units, b_units = units.chunk(2)
        self.scales.index_copy_(0, self._slots, self._own_scales * a_units * b_units)
        return list(torch._foreach_div(weights, units.unbind()))

    def _allocate(
        self, adapters: Adapters, slots: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        ranks, scales = [0] * slots, [0.0] * slots
        for slot, scale, a in zip(adapters.slots, adapters.scales, adapters.a, strict=True):
            ranks[slot], scales[slot] = a.shape[0], scale
        rank = -(-max(ranks) // _RANK_MULTIPLE) * _RANK_MULTIPLE
        k, width = adapters.a[0].shape[1], adapters.b[0].shape[0]
        self.a = torch.empty(slots, rank, k, dtype=dtype, device=device)
        self.b = torch.empty(slots, width, rank, dtype=dtype, device=device)
        self.ranks = _upload(ranks, torch.int32, device)
        self.scales = _upload(scales, torch.float32, device)
        self._slots = _upload(adapters.slots, torch.int64, device)
        self._own_scales = _upload(adapters.scales, torch.float32, device)
        self._a_slots = [self.a[slot, : ranks[slot]] for slot in adapters.slots]
        self._b_slots = [self.b[slot, :, : ranks[slot]] for slot in adapters.slots]
        self._dense = all(b.is_contiguous() for b in self._b_slots)


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the stream."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
