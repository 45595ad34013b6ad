"""What the lightning indexer must compute: fp64 between the contract's roundings.

Nothing here works in place.
"""

from collections.abc import Callable, Iterator
from math import inf
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.indexer import pages

Rounding = Callable[[Tensor], Tensor]


class Weights(NamedTuple):
    """The arguments of `IndexerWeights.pack`."""

    w_qb: Tensor
    w_qb_scale: Tensor | None
    wk: Tensor
    w_proj: Tensor
    ln_gamma: Tensor
    ln_beta: Tensor
    hadamard_q: Tensor | None
    hadamard_k: Tensor | None


class Written(NamedTuple):
    """All that the prolog writes, in the order of `indexer_topk`'s first arguments."""

    q: Tensor
    q_scale: Tensor
    head_weights: Tensor
    k_cache: Tensor
    k_scale_cache: Tensor


def to_bf16(x: Tensor) -> Tensor:
    return x.bfloat16().double()


def indexer_prolog(
    x: Tensor,
    q_norm: Tensor,
    q_norm_scale: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    w: Weights,
    *,
    eps: float = 1e-6,
    is_neox: bool = True,
) -> Written:
    q, k, weights = project(x, q_norm, q_norm_scale, cos, sin, w, eps=eps, is_neox=is_neox)
    codes, scales = quantise(k)
    caches = write(k_cache, codes, slots), write(k_scale_cache, scales, slots)
    return Written(*quantise(q), weights.half(), *caches)


def project(
    x: Tensor,
    q_norm: Tensor,
    q_norm_scale: Tensor,
    cos: Tensor,
    sin: Tensor,
    w: Weights,
    *,
    eps: float = 1e-6,
    is_neox: bool = True,
    rounded: Rounding = to_bf16,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [T, n, d], keys [T, 1, d] and head weights [T, n], before they are quantised."""
    heads, head_dim = w.w_proj.shape[1], w.wk.shape[1]

    def finish(values: Tensor, hadamard: Tensor | None) -> Tensor:
        values = rounded(rope(rounded(values), cos[:, None], sin[:, None], is_neox))
        return values if hadamard is None else rounded(values @ hadamard.double())

    assert w.w_qb_scale is not None
    q = q_norm.double() @ w.w_qb.double() * q_norm_scale.double() * w.w_qb_scale.double().T
    k = layer_norm(x.double() @ w.wk.double(), w.ln_gamma, w.ln_beta, eps)
    weights = rounded(x.double() @ w.w_proj.double()) / max(heads * head_dim, 1) ** 0.5
    q = q.view(len(x), heads, head_dim)
    return finish(q, w.hadamard_q), finish(k[:, None], w.hadamard_k), weights


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred / (variance + eps).sqrt() * gamma.double() + beta.double()


def rope(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    width = cos.shape[-1]
    if is_neox:
        first, second = slice(0, width // 2), slice(width // 2, width)
    else:
        first, second = slice(0, width, 2), slice(1, width, 2)
    turned = x.clone()
    turned[..., first] = x[..., first] * cos[..., first] - x[..., second] * sin[..., first]
    turned[..., second] = x[..., second] * cos[..., second] + x[..., first] * sin[..., second]
    return turned


def quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and an fp16 scale for each row. The gain and the scaled values are fp32."""
    peak = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)
    gain = (127 / peak).float()
    codes = torch.where(gain.isfinite(), (x * gain).float().round().nan_to_num(0), 0)
    return codes.to(torch.int8), (1 / gain.double()).clamp_max(65504).half()


def write(cache: Tensor, values: Tensor, slots: Tensor) -> Tensor:
    """A copy of `cache` with `values` at those of `slots` that lie in it."""
    flat = cache.flatten(0, 1).clone(memory_format=torch.contiguous_format)
    live = (slots >= 0) & (slots < len(flat))
    flat[slots[live].long()] = values[live]
    return flat.view(cache.shape)


class Row(NamedTuple):
    """One query's candidates. `sizes` bounds each score's terms, and so its rounding error."""

    token: int
    positions: Tensor
    slots: Tensor
    scores: Tensor
    sizes: Tensor


def score_rows(
    q: Tensor,
    q_scale: Tensor | None,
    head_weights: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    every: int = 1,
) -> Iterator[Row]:
    """The scores of `every` n-th query of each sequence. NaN counts as minus infinity."""
    is_fp8 = k_scale_cache is None
    codes, key_scales = pages.parts(k_cache) if k_scale_cache is None else (k_cache, k_scale_cache)
    all_weights = head_weights.double() * (1 if q_scale is None else q_scale[..., 0].double())
    blocks, page = codes.shape[:2]
    for i, length in enumerate(seq_lens.tolist()):
        if cu_seqlens_q is None:
            begin, end = (n * len(q) // len(seq_lens) for n in (i, i + 1))
        else:
            begin, end = cu_seqlens_q[i : i + 2].tolist()
        if not (0 <= begin <= end <= len(q) and 0 <= length <= block_table.shape[1] * page):
            continue
        block = block_table[i].long().repeat_interleave(page)[:length]
        positions = ((block >= 0) & (block < blocks)).nonzero()[:, 0]
        place = (block[positions], positions % page)
        keys, scales = codes[place][:, 0].double(), key_scales[place].flatten().double()
        for token in range(begin, end, every):
            seen = int((positions <= length - (end - token)).sum())
            query, weights = q[token].double().T, all_weights[token]
            products = (keys[:seen] @ query).relu()
            scores = (scales[:seen] * (products @ weights)).nan_to_num(-inf, inf, -inf)
            if is_fp8:  # whose dot products round too
                products = (keys[:seen].square() @ query.square()).sqrt()
            sizes = scales[:seen].abs() * (products @ weights.abs())
            slots = place[0][:seen] * page + place[1][:seen]
            yield Row(token, positions[:seen], slots, scores, sizes)


def best(row: Row, top_k: int) -> Tensor:
    """The positions of the highest scores, ascending. Ties go to the earlier position."""
    order = row.scores.argsort(descending=True, stable=True)
    return row.positions[order[:top_k]].sort().values


def indexer_topk(q: Tensor, top_k: int, return_slots: bool = False, **rest: Any) -> Tensor:
    """Takes the arguments of `score_rows`, by name."""
    indices = torch.full((len(q), top_k), -1, dtype=torch.int32, device=q.device)
    for row in score_rows(q, **rest):
        chosen = best(row, top_k)
        if return_slots:
            chosen = row.slots[torch.searchsorted(row.positions, chosen)]
        indices[row.token, : len(chosen)] = chosen
    return indices
