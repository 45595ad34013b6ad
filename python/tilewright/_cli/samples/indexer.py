"""The lightning indexer of DeepSeek-V3.2."""

from functools import partial

import torch
from torch import Tensor

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.indexer import api
from tilewright.ops.indexer.topk import api as topk
from tilewright.ops.indexer.weights import IndexerWeights

_HIDDEN, _RANK, _HEADS, _HEAD_DIM, _ROPE = 7168, 1536, 64, 128, 64
_PAGE, _TOP_K = 128, 2048


def _prolog(device: torch.device, *, small: bool) -> Sample:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    codes = partial(torch.randint, -128, 128, dtype=torch.int8, device=device)
    tokens, columns = 8 if small else 512, _HEADS * _HEAD_DIM
    x, q_norm = normal(tokens, _HIDDEN), codes((tokens, _RANK))
    token_scale, column_scale = (normal(rows, 1).float() / 100 for rows in (tokens, columns))
    w_qb, wk, w_proj = codes((_RANK, columns)), normal(_HIDDEN, _HEAD_DIM), normal(_HIDDEN, _HEADS)
    (gamma, beta), mixer = normal(2, _HEAD_DIM), normal(_HEAD_DIM, _HEAD_DIM)
    angles = normal(tokens, _ROPE)
    cos, sin = angles.cos(), angles.sin()

    def encode(heads: Tensor) -> tuple[Tensor, Tensor]:
        first, second = heads[..., :_ROPE].chunk(2, dim=-1)
        partners = torch.cat([-second, first], dim=-1)
        heads[..., :_ROPE] = heads[..., :_ROPE] * cos[:, None] + partners * sin[:, None]
        mixed = heads @ mixer.float()
        scale = mixed.abs().amax(-1, keepdim=True) / 127
        return mixed / scale, scale

    q = q_norm.float() @ w_qb.float() * token_scale * column_scale.T
    k = torch.layer_norm(x.float() @ wk.float(), [_HEAD_DIM], gamma.float(), beta.float(), 1e-6)
    weights = x.float() @ w_proj.float() * columns**-0.5
    expected = [*encode(q.view(tokens, _HEADS, _HEAD_DIM)), weights, *encode(k[:, None])]

    dtypes = [torch.int8, torch.float16, torch.float16, torch.int8, torch.float16]
    outputs = [torch.zeros_like(y, dtype=dtype) for y, dtype in zip(expected, dtypes, strict=True)]
    caches = [rows.unflatten(0, (-1, min(tokens, _PAGE))) for rows in outputs[3:]]
    w = IndexerWeights.pack(w_qb, column_scale, wk, w_proj, gamma, beta, mixer, mixer)
    inputs = (x, q_norm, token_scale, cos, sin, torch.arange(tokens, device=device))
    call = partial(api.indexer_prolog, *inputs, caches[0], caches[1], w, out=outputs[:3])
    shapes = f"DeepSeek-V3.2, {tokens} tokens, {_HEADS} heads of {_HEAD_DIM}"
    return Sample(api.PROLOG, shapes, call, outputs, expected, tolerance=2e-2)  # int8 loses 1%


def _topk(device: torch.device, *, small: bool) -> Sample:
    """One new token in each sequence. Small whole numbers make the scores exact in any order."""
    whole = partial(torch.randint, -4, 5, dtype=torch.int8, device=device)
    count = partial(torch.arange, dtype=torch.int32, device=device)
    sequences, length = (2, 4096) if small else (8, 65536)
    blocks = sequences * length // _PAGE
    q, k_cache = whole((sequences, _HEADS, _HEAD_DIM)), whole((blocks, _PAGE, 1, _HEAD_DIM))
    q_scale, weights = whole((sequences, _HEADS, 1)).half(), whole((sequences, _HEADS)).half()
    k_scale = whole((blocks, _PAGE, 1, 1)).half()
    table = count(blocks).flip(0).view(sequences, -1)

    products = q.float() @ k_cache[table].view(sequences, length, -1).float().mT
    scores = (products.relu() * q_scale * weights[..., None]).sum(1) * k_scale[table].flatten(1)
    ranked = (scores + 0).argsort(descending=True, stable=True)  # adding 0 turns -0 into 0
    expected = ranked[:, :_TOP_K].sort().values

    out = torch.zeros_like(expected, dtype=torch.int32)
    paging = (table, table.new_full([sequences], length), count(sequences + 1))
    call = partial(topk.indexer_topk, q, q_scale, weights, k_cache, k_scale, *paging, out=out)
    shapes = f"DeepSeek-V3.2, top {_TOP_K} of {length} keys, {sequences} queries"
    return Sample(topk.TOPK, shapes, call, [out], [expected.float()], tolerance=0)


MAKERS: list[Maker] = [_prolog, _topk]
