"""QK-norm + RoPE in vectorised PyTorch, for any device. It syncs to find the live tokens."""

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.qknorm_rope.calls import Rotate, Store, deciding_rows, row_of_each_frequency
from tilewright.ops.qknorm_rope.norm.torch import normalised


@serves_every_call
def qknorm_rope(call: Rotate) -> None:
    _rotate(call)


def _rotate(call: Rotate | Store) -> None:
    tokens = _live_tokens(call)
    cos, sin = _cos_sin(call, tokens)
    for x, weight in ((call.q, call.q_weight), (call.k, call.k_weight)):
        heads = _normalise(call, x[tokens], weight)
        _turn_pairs(heads, cos, sin, call.is_neox)
        x[tokens] = heads.to(x.dtype)


@serves_every_call
def qknorm_rope_store(call: Store) -> None:
    _rotate(call)
    blocks, block_size = call.k_cache.shape[:2]
    tokens, slots = _live_tokens(call), call.slots.long()
    tokens = tokens[_within(slots[tokens], blocks * block_size)]
    rows = (slots[tokens] // block_size, slots[tokens] % block_size)
    _write(call.k_cache, rows, call.k[tokens], call.k_scale, call.k_scale_tensor)
    _write(call.v_cache, rows, call.v[tokens], call.v_scale, call.v_scale_tensor)


def _within(indices: Tensor, limit: int) -> Tensor:
    return (indices >= 0) & (indices < limit)


def _live_tokens(call: Rotate | Store) -> Tensor:
    positions = torch.atleast_2d(call.positions)[deciding_rows(call)].long()
    return _within(positions, call.cos_sin_cache.shape[0]).all(0).nonzero()[:, 0]


def _cos_sin(call: Rotate | Store, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each is fp32 [tokens, 1, rope_dim / 2]."""
    rows = row_of_each_frequency(call)
    positions = torch.atleast_2d(call.positions)[:, tokens][rows * 2].T.long()
    values = call.cos_sin_cache.gather(0, positions).float()[:, None]
    return values[..., : len(rows)], values[..., len(rows) :]


def _normalise(call: Rotate | Store, x: Tensor, weight: Tensor | None) -> Tensor:
    wide = x.float() if weight is None else normalised(x, weight, call.eps, call.weight_offset)
    return wide.to(x.dtype).float() if call.round_norm else wide


def _turn_pairs(heads: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> None:
    half = cos.shape[-1]
    if is_neox:
        first, second = heads[..., :half], heads[..., half : 2 * half]
    else:
        first, second = heads[..., : 2 * half : 2], heads[..., 1 : 2 * half : 2]
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin


def _write(
    cache: Tensor,
    rows: tuple[Tensor, Tensor],
    values: Tensor,
    number: float | None,
    tensor: Tensor | None,
) -> None:
    if cache.dtype != torch.float8_e4m3fn:
        cache[rows] = values.to(cache.dtype)
        return
    if tensor is None:  # on a GPU, torch would multiply by a number's reciprocal
        tensor = values.new_full([1], 1.0 if number is None else number, dtype=torch.float32)
    largest = torch.finfo(cache.dtype).max
    codes = (values.float() / tensor.reshape(1)).clamp(-largest, largest).to(cache.dtype)
    cache.view(torch.uint8)[rows] = codes.view(torch.uint8)  # not every device indexes fp8
