"""The attention heads of Qwen3-8B, as slices of one fused projection, and its hidden states."""

from functools import partial

import torch
from torch import Tensor

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.qknorm_rope import api
from tilewright.ops.qknorm_rope.norm.api import RMS_NORM, rms_norm

_Q_HEADS, _KV_HEADS, _HEAD_DIM = 32, 8, 128
_ROPE_BASE = 1e6
_BLOCK_SIZE = 16


class _Layer:
    """Inputs, and the `new_q` and `new_k` that they should give."""

    def __init__(self, device: torch.device, small: bool) -> None:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        tokens, heads = _BLOCK_SIZE if small else 4096, [_Q_HEADS, _KV_HEADS, _KV_HEADS]
        self.shapes = f"Qwen3-8B, {tokens} tokens, {_Q_HEADS} + {_KV_HEADS} heads of {_HEAD_DIM}"
        self.q, self.k, self.v = normal(tokens, sum(heads), _HEAD_DIM).split(heads, dim=1)
        q_weight, k_weight = normal(2, _HEAD_DIM)
        positions = torch.arange(tokens, device=device)
        exponents = torch.arange(0, _HEAD_DIM, 2, device=device) / _HEAD_DIM
        angles = torch.outer(positions, _ROPE_BASE**-exponents)
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        self.rest = (q_weight, k_weight, table, positions)
        self.new_q = _norm_and_rotate(self.q, q_weight, table)
        self.new_k = _norm_and_rotate(self.k, k_weight, table)


def _norm_and_rotate(x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    cos, sin = table[:, None].chunk(2, dim=-1)
    first, second = torch.rms_norm(x.float(), [_HEAD_DIM], weight.float(), 1e-6).chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _rotate(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    call = partial(api.qknorm_rope, layer.q, layer.k, *layer.rest, is_neox=True)
    return Sample(api.ROTATE, layer.shapes, call, [layer.q, layer.k], [layer.new_q, layer.new_k])


def _store(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, small)
    q, k, v = layer.q, layer.k, layer.v
    flat = k.new_zeros(2, *k.shape)
    k_cache, v_cache = flat.unflatten(1, (-1, _BLOCK_SIZE))
    slots = torch.arange(len(k), device=device).flip(0)
    arguments = (q, k, v, *layer.rest, k_cache, v_cache, slots)
    call = partial(api.qknorm_rope_store, *arguments, is_neox=True)
    expected = [layer.new_q, layer.new_k, layer.new_k.flip(0), v.float().flip(0)]
    return Sample(api.STORE, layer.shapes, call, [q, k, *flat], expected)


def _norm(device: torch.device, *, small: bool) -> Sample:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    tokens, width = 2 if small else 4096, _Q_HEADS * _HEAD_DIM
    (x, residual, out), weight = normal(3, tokens, width), normal(width)
    total = x.float() + residual
    call = partial(rms_norm, x, weight, residual=residual, out=out)
    expected = [total, torch.rms_norm(total, [width], weight.float(), 1e-6)]
    shapes = f"Qwen3-8B, {tokens} tokens of {width}"
    return Sample(RMS_NORM, shapes, call, [residual, out], expected)


MAKERS: list[Maker] = [_rotate, _store, _norm]
