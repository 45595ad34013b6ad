"""What QK-norm + RoPE and the cache write must compute, in fp64. Nothing here works in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn


def qknorm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos_sin_cache: Tensor,
    positions: Tensor,
    *,
    is_neox: bool,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_norm: bool = False,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> tuple[Tensor, Tensor]:
    """The new q and k, before their last rounding."""
    live, cos, sin = look_up(cos_sin_cache, positions, mrope_section, mrope_interleaved)

    def new(x: Tensor, weight: Tensor | None) -> Tensor:
        normed = rms_norm(x, weight, eps, weight_offset)
        if round_norm:
            normed = normed.to(x.dtype).double()
        return torch.where(live[:, None, None], rope(normed, cos, sin, is_neox), x.double())

    return new(q, q_weight), new(k, k_weight)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, weight_offset: float) -> Tensor:
    x = x.double()
    if weight is None:
        return x
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * (weight.double() + weight_offset)


def rope(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    first, second = pairs(cos.shape[-1], is_neox)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def pairs(frequencies: int, is_neox: bool) -> tuple[slice, slice]:
    """Where in a head the first values of the pairs lie, and where the second."""
    if is_neox:
        return slice(0, frequencies), slice(frequencies, 2 * frequencies)
    return slice(0, 2 * frequencies, 2), slice(1, 2 * frequencies, 2)


def look_up(
    cos_sin_cache: Tensor,
    positions: Tensor,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Which tokens are live [T], and their cosines and sines [T, 1, rope_dim / 2]."""
    length, frequencies = cos_sin_cache.shape[0], cos_sin_cache.shape[1] // 2
    rows = torch.zeros(frequencies, dtype=torch.int64)
    if mrope_section is not None:
        time, height, width = mrope_section
        if mrope_interleaved:
            rows[1 : 3 * height : 3], rows[2 : 3 * width : 3] = 1, 2
        else:
            rows[time : time + height], rows[time + height :] = 1, 2

    positions = torch.atleast_2d(positions).long()
    in_table = (positions >= 0) & (positions < length)
    live = in_table[sorted(set(rows.tolist())) or [0]].all(0)
    if length == 0:
        cos_sin_cache = cos_sin_cache.new_zeros(1, 2 * frequencies)
    chosen = (positions * in_table)[rows.to(positions.device)].T
    cos = cos_sin_cache[:, :frequencies].gather(0, chosen)
    sin = cos_sin_cache[:, frequencies:].gather(0, chosen)
    return live, cos.double()[:, None], sin.double()[:, None]


def encode(values: Tensor, dtype: torch.dtype, scale: float | Tensor | None) -> Tensor:
    """What a cache of `dtype` holds for `values`. The scale and the quotient are fp32."""
    if dtype != FP8:
        return values.to(dtype)
    divisor = torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32)
    quotient = values.double() / divisor.to(values.device).double().reshape(1)
    return quotient.float().clamp(-448, 448).to(FP8)


def write(
    cache: Tensor, values: Tensor, slots: Tensor, live: Tensor, scale: float | Tensor | None
) -> Tensor:
    """A copy of `cache` with the `values` of the `live` tokens at their `slots`."""
    flat = cache.flatten(0, 1).clone(memory_format=torch.contiguous_format)
    slots = slots.long()
    stored = live & (slots >= 0) & (slots < len(flat))
    bits = torch.uint8 if cache.dtype == FP8 else torch.int16
    flat.view(bits)[slots[stored]] = encode(values[stored], cache.dtype, scale).view(bits)
    return flat.view(cache.shape)
