"""The prolog in PyTorch. Each cast to a narrower type is one of the contract's roundings."""

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright._runtime.matmul import integer_matmul
from tilewright.ops.indexer import pages
from tilewright.ops.indexer.calls import (
    BLOCK,
    LARGEST_FP8,
    LEAST_PEAK,
    Prolog,
    head_weight_factor,
    is_fp8,
)

_TOKENS_AT_ONCE = 1024  # bounds the fp32 intermediates
_MAX_CODE = 127
_MAX_SCALE = torch.finfo(torch.float16).max


@serves_every_call
def indexer_prolog(call: Prolog) -> None:
    for start in range(0, call.x.shape[0], _TOKENS_AT_ONCE):
        tokens = slice(start, start + _TOKENS_AT_ONCE)
        x = call.x[tokens].contiguous().float()
        *angles, has_angles = _angles(call, tokens)
        q, scales = _encode(call, _queries(call, tokens), angles, call.hadamard_q)
        keys = _encode(call, _keys(call, x), angles, call.hadamard_k)
        _store(call, call.slots[tokens].long().where(has_angles, -1), *keys)
        weights = (x @ call.w_proj.float()).bfloat16().float() * head_weight_factor(*q.shape[1:])
        call.q[tokens] = q
        if call.q_scale is None:
            call.head_weights[tokens] = weights * scales[..., 0]
        else:
            call.q_scale[tokens], call.head_weights[tokens] = scales, weights.half()


def _angles(call: Prolog, tokens: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines and sines, [tokens, rope], and which tokens have any. The others get zeros."""
    if call.positions is None:
        return call.cos[tokens], call.sin[tokens], call.x.new_ones((), dtype=torch.bool)
    positions = call.positions[tokens].long()
    inside = (positions >= 0) & (positions < len(call.cos))

    def look_up(table: Tensor) -> Tensor:
        rows = table.new_zeros(len(positions), table.shape[1])
        rows[inside] = table[positions[inside]]
        return rows.repeat(1, 2) if call.is_neox else rows.repeat_interleave(2, dim=1)

    return look_up(call.cos), look_up(call.sin), inside


def _queries(call: Prolog, tokens: slice) -> Tensor:
    """fp32 [tokens, n, d]."""
    q_norm = call.q_norm[tokens].contiguous()
    if call.q_norm_scale is None or call.w_qb_scale is None:
        q = q_norm.float() @ call.w_qb.float()
    elif is_fp8(call):
        q = _block_product(q_norm, call.w_qb, call.q_norm_scale[tokens], call.w_qb_scale)
    else:
        q = integer_matmul(q_norm, call.w_qb, torch.float32)
        q = q.mul_(call.q_norm_scale[tokens]).mul_(call.w_qb_scale.T)
    return q.bfloat16().float().view(len(q), *call.q.shape[1:])


def _block_product(a: Tensor, b: Tensor, of_a: Tensor, of_b: Tensor) -> Tensor:
    total = of_a.new_zeros(len(a), b.shape[1])
    for block, of_columns in enumerate(of_b.repeat_interleave(BLOCK, dim=1)[:, : b.shape[1]]):
        ks = slice(block * BLOCK, (block + 1) * BLOCK)
        total += a[:, ks].float() @ b[ks].float() * (of_a[:, block, None] * of_columns)
    return total


def _keys(call: Prolog, x: Tensor) -> Tensor:
    """fp32 [tokens, 1, d]."""
    k = x @ call.wk.float()
    if is_fp8(call):
        k = k.bfloat16().float()
    k -= k.mean(-1, keepdim=True)
    k /= (k.square().mean(-1, keepdim=True) + call.eps).sqrt()
    k = (k * call.ln_gamma.float() + call.ln_beta.float())[:, None]
    return k if is_fp8(call) else k.bfloat16().float()


def _encode(
    call: Prolog, heads: Tensor, angles: list[Tensor], hadamard: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rotate `heads` in place, mix them, and return their codes and scales."""
    cos, sin = angles
    rotated = heads[..., : cos.shape[1]]
    rotated[:] = _rope(rotated, cos[:, None], sin[:, None], call.is_neox)
    if hadamard is not None:
        heads = (heads.flatten(0, 1).bfloat16().float() @ hadamard.float()).view(heads.shape)
    return _to_fp8(heads, call.power_of_two) if is_fp8(call) else _to_int8(heads.bfloat16().float())


def _rope(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    half = x.shape[-1] // 2
    if is_neox:
        partners = torch.cat([-x[..., half:], x[..., :half]], dim=-1)
    else:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + partners * sin


def _peak(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros(*x.shape[:-1], 1)


def _to_fp8(x: Tensor, power_of_two: bool) -> tuple[Tensor, Tensor]:
    scale = _peak(x).clamp_min(LEAST_PEAK) / x.new_full((), LARGEST_FP8)
    if power_of_two:
        raised = (scale.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scale = torch.where(scale.isnan(), scale, raised.view(torch.float32))
    return (x * scale.reciprocal()).to(torch.float8_e4m3fn), scale


def _to_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    peak = _peak(x)
    gain = torch.full_like(peak, _MAX_CODE) / peak  # `127 / peak` would round a reciprocal
    codes = (x * gain).round_().nan_to_num_(0, 0, 0)  # the gain of a zero row is infinite
    return codes.to(torch.int8), gain.reciprocal().clamp_max(_MAX_SCALE).half()


def _store(call: Prolog, slots: Tensor, codes: Tensor, scales: Tensor) -> None:
    blocks, page = call.k_cache.shape[:2]
    live = ((slots >= 0) & (slots < blocks * page)).nonzero()[:, 0]
    rows = (slots[live] // page, slots[live] % page)
    all_codes, all_scales = pages.split(call.k_cache, call.k_scale_cache)
    all_codes.view(torch.int8)[rows], all_scales[rows] = codes.view(torch.int8)[live], scales[live]
