"""Adapters on the q, k and v projections of Llama-3-8B, with some rows on the base model."""

from functools import partial

import torch
from torch import Tensor

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.lora import api
from tilewright.ops.lora.linear import api as linear
from tilewright.ops.lora.plan import LoraPlan

_K, _WIDTHS = 4096, (4096, 1024, 1024)
_RANK, _SCALE = 16, 2.0


class _Layer:
    """Inputs, and the `hidden` and `new_y` that they should give."""

    def __init__(self, device: torch.device, small: bool) -> None:
        def normal(*shape: int, terms: int = 1) -> Tensor:
            return (torch.randn(shape, device=device) * terms**-0.5).bfloat16()

        tokens, adapters = (8, 2) if small else (256, 8)
        self.shapes = f"Llama-3-8B qkv, {tokens} tokens, {adapters} adapters of rank {_RANK}"
        self.x, self.y = normal(tokens, _K), normal(tokens, sum(_WIDTHS))
        self.a = [normal(adapters, _RANK, _K, terms=_K) for _ in _WIDTHS]
        self.b = [normal(adapters, width, _RANK, terms=_RANK) for width in _WIDTHS]
        ids = torch.arange(tokens, dtype=torch.int32, device=device) % (adapters + 1) - 1
        self.plan = LoraPlan(adapters, tokens, device)
        self.plan.update(ids)

        self.hidden = torch.zeros(len(_WIDTHS), tokens, _RANK, device=device)
        self.new_y = self.y.float()
        slices = zip(self.a, self.b, self.hidden, self.new_y.split(_WIDTHS, dim=1), strict=True)
        for a, b, hidden, y in slices:
            for slot in range(adapters):
                rows = ids == slot
                hidden[rows] = _SCALE * self.x[rows].float() @ a[slot].float().T
                y[rows] += hidden[rows] @ b[slot].float().T


def _apply(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    call = partial(api.lora_apply, layer.x, layer.a, layer.b, layer.y, layer.plan, _SCALE)
    return Sample(api.APPLY, layer.shapes, call, [layer.y], [layer.new_y])


def _shrink(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    hidden = torch.full_like(layer.hidden, torch.nan)
    call = partial(api.lora_shrink, layer.x, layer.a, hidden, layer.plan, _SCALE)
    return Sample(api.SHRINK, layer.shapes, call, [hidden], [layer.hidden], tolerance=1e-4)


def _expand(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    call = partial(api.lora_expand, layer.hidden, layer.b, layer.y, layer.plan)
    return Sample(api.EXPAND, layer.shapes, call, [layer.y], [layer.new_y])


def _linear(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    weight = layer.x.new_empty(sum(_WIDTHS), _K).normal_(0, _K**-0.5)
    expected = layer.x.float() @ weight.float().T + (layer.new_y - layer.y)
    operands = layer.x, weight, layer.a, layer.b, layer.plan, _SCALE
    call = partial(linear.lora_linear, *operands, out=layer.y)
    return Sample(linear.LINEAR, layer.shapes, call, [layer.y], [expected])


MAKERS: list[Maker] = [_apply, _linear, _shrink, _expand]
