"""One layer's adapters, stacked as the ops take them.

The weights are copied in afresh for every call of the model. No cheaper scheme is safe: a write
through `.data`, which is how PEFT swaps an adapter, leaves no trace on the parameter.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from tilewright.integrations.peft._adapters import Adapters

_RANK_MULTIPLE = 8  # keeps the rows of b on 16-byte boundaries
_FP16_PEAK = 2.0**14  # the largest power of two whose double fits fp16
_MIN_PEAK = 2.0**-36  # keeps the product of two units and a scale within fp32
_EXPONENT_BITS = 0x7F800000


class Stacks:
    """The memory is kept from call to call while the adapters' ranks and scales stay the same.

    With `experts`, `a` and `b` have an axis of that length after the slots'.
    """

    adapters: Adapters
    a: Tensor
    b: Tensor
    ranks: Tensor
    scales: Tensor

    def __init__(self, experts: int | None = None) -> None:
        self.experts = experts
        self.filled: tuple[torch.dtype, torch.device] | None = None
        self.fills = 0  # each may have moved the memory
        self.narrows = False
        self._layout: object = None
        self._places: list[Tensor] = []

    def assign(self, adapters: Adapters, slots: int) -> None:
        """Name what `fill` copies. The other slots get rank 0."""
        self.adapters, self._count, self.filled = adapters, slots, None

    def fill(self, like: Tensor) -> None:
        """Hold the adapters at the dtype and device of `like`, unless that is so already."""
        kind = (like.dtype, like.device)
        if kind == self.filled:
            return
        self.filled = None
        self.fills += 1
        adapters = self.adapters
        weights = adapters.a + adapters.b
        shapes = [weight.shape for weight in weights]
        self.narrows = like.dtype == torch.float16 and any(w.dtype != like.dtype for w in weights)
        layout = (self._count, kind, adapters.slots, adapters.scales, shapes, self.narrows)
        if layout != self._layout:
            self._layout = None
            with torch.inference_mode(False):  # so that later calls may be in either mode
                self._allocate(*kind)
            self._layout = layout
        self.copy()
        self.filled = kind

    def copy(self) -> None:
        weights, count = self.adapters.a + self.adapters.b, len(self.adapters.a)
        if self.narrows:
            weights = self._fit_to_fp16(weights)
        if self.experts:
            weights = [w.reshape(p.shape) for w, p in zip(weights, self._places, strict=True)]
        # A list is copied in one launch only if every destination is dense.
        if self._dense:
            torch._foreach_copy_(self._places, weights)
        else:
            torch._foreach_copy_(self._places[:count], weights[:count])
            torch._foreach_copy_(self._places[count:], weights[count:])

    def pairs(self) -> Iterable[tuple[Tensor, Tensor]]:
        """Each weight's place, and the weight."""
        return zip(self._places, self.adapters.a + self.adapters.b, strict=True)

    def _fit_to_fp16(self, weights: list[Tensor]) -> list[Tensor]:
        """Move each matrix to the top of fp16's range by a power of two, which `scales` undoes."""
        weights = [weight.to(self.a.device, torch.float32) for weight in weights]
        peaks = torch.stack(torch._foreach_norm(weights, torch.inf)).clamp_(min=_MIN_PEAK)
        units = (peaks.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / _FP16_PEAK
        a_units, b_units = units.chunk(2)
        self.scales.index_copy_(0, self._slots, self._own_scales * a_units * b_units)
        return list(torch._foreach_div(weights, units.unbind()))

    def _allocate(self, dtype: torch.dtype, device: torch.device) -> None:
        adapters = self.adapters
        ranks, scales = [0] * self._count, [0.0] * self._count
        for slot, scale, a in zip(adapters.slots, adapters.scales, adapters.a, strict=True):
            ranks[slot], scales[slot] = a.shape[0] // (self.experts or 1), scale
        rank = -(-max(ranks) // _RANK_MULTIPLE) * _RANK_MULTIPLE
        k, width = adapters.a[0].shape[1], adapters.b[0].shape[0]
        leading = (self._count, self.experts) if self.experts else (self._count,)
        self.a = torch.empty(*leading, rank, k, dtype=dtype, device=device)
        self.b = torch.empty(*leading, width, rank, dtype=dtype, device=device)
        self.ranks = _upload(ranks, torch.int32, device)
        self.scales = _upload(scales, torch.float32, device)
        if self.narrows:
            self._slots = _upload(adapters.slots, torch.int64, device)
            self._own_scales = _upload(adapters.scales, torch.float32, device)
        # PEFT keeps the experts' A as [E * r, K], and their B as [N, r * E].
        b = self.b.permute(0, 2, 3, 1) if self.experts else self.b
        self._places = [self.a[slot, ..., : ranks[slot], :] for slot in adapters.slots]
        self._places += [b[slot, :, : ranks[slot]] for slot in adapters.slots]
        self._dense = all(place.is_contiguous() for place in self._places)


class Refill:
    """Copies again into those of a model's stacks that are filled, in as few calls as it can."""

    def __init__(self, stacks: Iterable[Stacks]) -> None:
        self._stacks = list(stacks)
        self._fills: object = None
        self._lists: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        self._apart: list[Stacks] = []

    def __call__(self) -> None:
        fills = [stacks.fills for stacks in self._stacks]
        if fills != self._fills:
            self._group()
            self._fills = fills
        with torch.no_grad():
            for places, weights in self._lists.values():
                torch._foreach_copy_(places, weights)
            for stacks in self._apart:
                stacks.copy()

    def _group(self) -> None:
        self._lists, self._apart = {}, []
        for stacks in self._stacks:
            if stacks.filled and (stacks.narrows or stacks.experts):
                self._apart.append(stacks)
            elif stacks.filled:
                for place, weight in stacks.pairs():
                    dense = place.is_contiguous() and weight.is_contiguous()
                    kind = (stacks.filled, weight.dtype, dense)
                    places, weights = self._lists.setdefault(kind, ([], []))
                    places.append(place)
                    weights.append(weight)


def _upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the stream."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
