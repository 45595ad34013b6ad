"""The prolog in PyTorch. Each `.bfloat16()` and `.half()` is one of the contract's roundings."""

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright._runtime.matmul import integer_matmul
from tilewright.ops.indexer.calls import Prolog, head_weight_factor

_TOKENS_AT_ONCE = 1024  # bounds the fp32 intermediates
_MAX_CODE = 127
_MAX_SCALE = torch.finfo(torch.float16).max


@serves_every_call
def indexer_prolog(call: Prolog) -> None:
    for start in range(0, call.x.shape[0], _TOKENS_AT_ONCE):
        tokens = slice(start, start + _TOKENS_AT_ONCE)
        x = call.x[tokens].contiguous().float()
        queries, keys = _queries(call, tokens), _keys(call, x)
        call.q[tokens], call.q_scale[tokens] = _encode(call, tokens, queries, call.hadamard_q)
        _store(call, tokens, *_encode(call, tokens, keys, call.hadamard_k))
        call.head_weights[tokens] = _head_weights(call, x)


def _queries(call: Prolog, tokens: slice) -> Tensor:
    """bf16 [tokens, n, d]."""
    q = integer_matmul(call.q_norm[tokens], call.w_qb, torch.float32)
    q = q.mul_(call.q_norm_scale[tokens]).mul_(call.w_qb_scale.T)
    return q.bfloat16().view(len(q), *call.q.shape[1:])


def _keys(call: Prolog, x: Tensor) -> Tensor:
    """bf16 [tokens, 1, d]."""
    k = x @ call.wk.float()
    k -= k.mean(-1, keepdim=True)
    k /= (k.square().mean(-1, keepdim=True) + call.eps).sqrt()
    return (k * call.ln_gamma.float() + call.ln_beta.float()).bfloat16()[:, None]


def _head_weights(call: Prolog, x: Tensor) -> Tensor:
    weights = (x @ call.w_proj.float()).bfloat16()
    return (weights.float() * head_weight_factor(*call.q.shape[1:])).half()


def _encode(
    call: Prolog, tokens: slice, heads: Tensor, hadamard: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Rotate `heads` in place, mix them, and return their codes and scales."""
    rotated = heads[..., : call.cos.shape[1]]
    cos, sin = call.cos[tokens, None], call.sin[tokens, None]
    rotated[:] = _rope(rotated.float(), cos, sin, call.is_neox).bfloat16()
    if hadamard is not None:
        heads = (heads.flatten(0, 1).float() @ hadamard.float()).bfloat16().view(heads.shape)
    return _quantise(heads.float())


def _rope(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    half = x.shape[-1] // 2
    if is_neox:
        partners = torch.cat([-x[..., half:], x[..., :half]], dim=-1)
    else:
        partners = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return x * cos + partners * sin


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.new_zeros(*x.shape[:-1], 1)
    gain = torch.full_like(peak, _MAX_CODE) / peak  # `127 / peak` would round a reciprocal
    codes = (x * gain).round_().nan_to_num_(0, 0, 0)  # the gain of a zero row is infinite
    return codes.to(torch.int8), gain.reciprocal().clamp_max(_MAX_SCALE).half()


def _store(call: Prolog, tokens: slice, codes: Tensor, scales: Tensor) -> None:
    blocks, page = call.k_cache.shape[:2]
    slots = call.slots[tokens].long()
    live = ((slots >= 0) & (slots < blocks * page)).nonzero()[:, 0]
    rows = (slots[live] // page, slots[live] % page)
    call.k_cache[rows], call.k_scale_cache[rows] = codes[live], scales[live]
