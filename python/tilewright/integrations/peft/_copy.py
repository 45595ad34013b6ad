"""Copies the adapters of many layers into their stacks, in few launches.

The weights are copied in afresh for every call of the model. No cheaper scheme is safe: a write
through `.data`, which is how PEFT swaps an adapter, leaves no trace on the parameter.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tilewright.integrations.peft._adapters import Adapters

_FP16_PEAK = 2.0**14  # the largest power of two whose double fits fp16
_MIN_PEAK = 2.0**-36  # keeps the product of two units and a scale within fp32
_EXPONENT_BITS = 0x7F800000
_MAX_STAGED = 1 << 25  # values at once, which bounds the scratch


@dataclass(eq=False)
class Load:
    """One layer's adapters, and where each A and then each B goes.

    A matrix may have a place with more columns, or with three axes and as many values.
    """

    adapters: Adapters
    places: list[Tensor]
    scales: Tensor
    own_scales: Tensor | None  # if the weights must be fitted to fp16, which changes `scales`


@dataclass
class _Group:
    places: list[Tensor] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    units: list[int] = field(default_factory=list)  # of fitted weights, where each one's unit goes


class Copy:
    """For loads with as many slots, and places of one dtype and device.

    torch copies a list in one launch only if both sides are dense and alike. So weights that must
    be widened or fitted are first stacked with those of their shape, and treated together.
    """

    def __init__(self, loads: Sequence[Load]) -> None:
        self._direct: dict[object, _Group] = {}
        self._staged: list[_Group] = []
        self._filling: dict[object, _Group] = {}
        self._scales: list[Tensor] = []
        own_scales: list[Tensor] = []
        for load in loads:
            adapters, units = load.adapters, []
            if load.own_scales is not None:
                first = 2 * len(load.scales) * len(own_scales)
                units = [first + 2 * slot + side for side in (0, 1) for slot in adapters.slots]
                own_scales.append(load.own_scales)
                self._scales.append(load.scales)
            for index, weight in enumerate(adapters.a + adapters.b):
                self._add(load.places[index], weight, units[index : index + 1])
        if own_scales:
            self._own_scales = torch.stack(own_scales)
            order = [unit for group in self._staged for unit in group.units]
            self._order = upload(order, torch.int64, self._own_scales.device)

    def _add(self, place: Tensor, weight: Tensor, unit: list[int]) -> None:
        source = (weight.dtype, weight.device)
        if unit or (place.dim() == 2 and place.shape != weight.shape):
            kind = (source, weight.shape, place.shape, bool(unit))
            group = self._filling.get(kind)
            if group is None or len(group.weights) * weight.numel() >= _MAX_STAGED:
                group = self._filling[kind] = _Group()
                self._staged.append(group)
            group.units += unit
        else:
            key = (source, place.dim(), place.is_contiguous() and weight.is_contiguous())
            group = self._direct.get(key) or self._direct.setdefault(key, _Group())
        group.places.append(place)
        group.weights.append(weight)

    @torch.inference_mode()
    def __call__(self) -> None:
        for group in self._direct.values():
            places, weights = group.places, group.weights
            if places[0].dim() == 3:
                weights = list(map(Tensor.reshape_as, weights, places))
            torch._foreach_copy_(places, weights)
        units = []
        for group in self._staged:
            block, place = torch.stack(group.weights), group.places[0]
            if group.units:
                block = block.to(place.device, torch.float32)
                units.append(_fit_to_fp16(block))
            if place.dim() == 3:
                block = block.view(-1, *place.shape)
            elif extra := place.shape[1] - block.shape[2]:
                block = torch.nn.functional.pad(block, (0, extra))
            torch._foreach_copy_(group.places, block.unbind())
        if units:
            table = self._own_scales.new_ones(*self._own_scales.shape, 2)
            table.view(-1).index_copy_(0, self._order, torch.cat(units))
            scales = self._own_scales * table[..., 0] * table[..., 1]
            torch._foreach_copy_(self._scales, scales.unbind())


def copies(loads: Iterable[Load]) -> list[Copy]:
    """One for each dtype and device."""
    kinds: dict[object, list[Load]] = {}
    for load in loads:
        kinds.setdefault((load.places[0].dtype, load.scales.device), []).append(load)
    return list(map(Copy, kinds.values()))


def _fit_to_fp16(block: Tensor) -> Tensor:
    """Move each matrix to the top of fp16's range by a power of two, and return its new unit."""
    peaks: Tensor = torch.linalg.vector_norm(block, torch.inf, dim=(1, 2)).clamp_(min=_MIN_PEAK)
    units = (peaks.view(torch.int32) & _EXPONENT_BITS).view(torch.float32) / _FP16_PEAK
    block /= units.view(-1, 1, 1)
    return units


def upload(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Unlike `torch.tensor(values, device=device)`, this does not wait for the stream."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)
