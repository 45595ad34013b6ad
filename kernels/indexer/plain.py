"""The indexer as separate PyTorch ops: what the benchmarks compare with. Neither step syncs."""

from collections.abc import Callable

import torch
from torch import Tensor

from kernels.indexer import pages
from kernels.indexer.inputs import Inputs, Search
from kernels.indexer.reference import Written

_MIN_ROWS = 32  # cuBLASLt refuses a short int8 operand
_QUERIES_AT_ONCE = 64


def prolog(inputs: Inputs) -> Written:
    """For calls with no padding, both Hadamard matrices and the default options."""
    x, w, slots = inputs["x"], inputs["w"], inputs["slots"]
    cos, sin = inputs["cos"][:, None], inputs["sin"][:, None]
    heads, head_dim = w.w_proj.shape[1], w.wk.shape[1]

    def encode(values: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
        values = values.bfloat16()
        wide, rest = values[..., : cos.shape[-1]].float(), values[..., cos.shape[-1] :]
        first, second = wide.chunk(2, dim=-1)
        rotated = wide * cos + torch.cat([-second, first], dim=-1) * sin
        mixed = (torch.cat([rotated.bfloat16(), rest], dim=-1) @ hadamard).float()
        gain = 127 / mixed.abs().amax(-1, keepdim=True)
        return (mixed * gain).round().char(), gain.reciprocal().half()

    q = _int8_product(inputs["q_norm"], w.w_qb) * inputs["q_norm_scale"] * w.w_qb_scale.T
    norm = (w.ln_gamma.float(), w.ln_beta.float(), inputs["eps"])
    k = torch.layer_norm(_fp32_product(x, w.wk), [head_dim], *norm)
    caches = inputs["k_cache"], inputs["k_scale_cache"]
    page = caches[0].shape[1]
    place = slots // page, slots % page  # through a flat view, torch.compile would copy the caches
    for cache, values in zip(caches, encode(k[:, None], w.hadamard_k), strict=True):
        cache[place] = values
    weights = ((x @ w.w_proj).float() * (heads * head_dim) ** -0.5).half()
    return Written(*encode(q.view(-1, heads, head_dim), w.hadamard_q), weights, *caches)


def prolog_fp8(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """For calls with no padding, and e4m3 operands in whole blocks."""
    x, w, slots, cache = inputs["x"], inputs["w"], inputs["slots"], inputs["k_cache"]
    cos, sin = (inputs[name][inputs["positions"], None] for name in ("cos", "sin"))
    heads, head_dim, half, page = w.w_proj.shape[1], w.wk.shape[1], cos.shape[-1], cache.shape[1]

    def encode(values: Tensor, hadamard: Tensor | None) -> tuple[Tensor, Tensor]:
        rotated, rest = values.float().tensor_split([2 * half], dim=-1)
        shape, axis = ((2, half), -2) if inputs["is_neox"] else ((half, 2), -1)
        first, second = rotated.unflatten(-1, shape).unbind(axis)
        rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
        values = torch.cat([rotated.flatten(-2), rest], dim=-1)
        values = values if hadamard is None else (values.bfloat16() @ hadamard).float()
        scale = values.abs().amax(-1, keepdim=True).clamp_min(1e-4) / 448
        scale = scale.log2().ceil().exp2() if inputs["power_of_two"] else scale
        return (values / scale).to(torch.float8_e4m3fn), scale

    q_norm = inputs["q_norm"].float() * inputs["q_norm_scale"].repeat_interleave(128, 1)
    w_qb = w.w_qb.float() * w.w_qb_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    q = (q_norm.bfloat16() @ w_qb.bfloat16()).view(-1, heads, head_dim)
    q, q_scale = encode(q, w.hadamard_q)
    norm = (w.ln_gamma.float(), w.ln_beta.float(), inputs["eps"])
    k = torch.layer_norm((x @ w.wk).float(), [head_dim], *norm)
    regions = cache.flatten(1).split([page * head_dim, page * 4], dim=1)
    for region, values in zip(regions, encode(k[:, None], w.hadamard_k), strict=True):
        region.unflatten(1, (page, -1))[slots // page, slots % page] = values[:, 0].view(
            torch.uint8
        )
    return q, (x @ w.w_proj).float() * (heads * head_dim) ** -0.5 * q_scale[..., 0], cache


def score(q: Tensor, weights: Tensor, own: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """Of some queries, at the positions `own`, against all the keys of their sequence."""
    product = _int8_product if keys.dtype == torch.int8 else _fp32_product
    products = product(q.flatten(0, 1), keys.T).view(len(q), -1, len(keys))
    scores = (products.relu() * weights).sum(1) * scales
    return scores.masked_fill(torch.arange(len(keys), device=q.device) > own[:, None], -torch.inf)


def topk(search: Search, inputs: Inputs, score: Callable[..., Tensor] = score) -> Tensor:
    """For sequences that fill their pages, and whose queries each see at least `top_k` keys."""
    counts, results = [new for new, _ in search.sequences], []
    q, all_weights = inputs["q"], inputs["head_weights"].float()[..., None]
    if search.fp8:
        codes, key_scales = pages.parts(inputs["k_cache"])
        q, codes = q.bfloat16(), codes.bfloat16()
    else:
        codes, key_scales = inputs["k_cache"], inputs["k_scale_cache"]
        all_weights = all_weights * inputs["q_scale"]
    queries, weights = q.split(counts), all_weights.split(counts)
    positions = torch.arange(max(keys for _, keys in search.sequences), device=inputs["q"].device)
    for i, (new, length) in enumerate(search.sequences):
        blocks = inputs["block_table"][i]
        keys, scales = codes[blocks].view(length, -1), key_scales[blocks].view(length)
        parts = (queries[i], weights[i], positions[length - new : length])
        for some in zip(*(part.split(_QUERIES_AT_ONCE) for part in parts), strict=True):
            results.append(score(*some, keys, scales).topk(search.top_k, sorted=False).indices)
    return torch.cat(results).sort().values.int()


def _fp32_product(a: Tensor, b: Tensor) -> Tensor:
    """Of bf16 operands, on tensor cores where there are any."""
    return torch.mm(a, b, out_dtype=torch.float32) if a.is_cuda else a.float() @ b.float()


def _int8_product(a: Tensor, b: Tensor) -> Tensor:
    rows = len(a)
    if rows < _MIN_ROWS:
        a = torch.nn.functional.pad(a, (0, 0, 0, _MIN_ROWS - rows))
    return torch._int_mm(a, b)[:rows]
