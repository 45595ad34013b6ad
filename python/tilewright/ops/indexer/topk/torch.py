"""The exact top-k in PyTorch, a block of queries against a block of keys at a time.

A score and its position are packed into one int64, the radix key, whose order is the contract's:
the higher score first, then the earlier position. No two radix keys of a query are equal, so
merging each block into the best so far selects what a sort of the whole row would.
"""

from itertools import pairwise

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright._runtime.matmul import integer_matmul
from tilewright.ops.indexer.pages import split
from tilewright.ops.indexer.topk.calls import TopK, row_bounds

_KEYS_AT_ONCE = 4096
_VALUES_AT_ONCE = 1 << 22  # in a block's products, and in its radix keys

_LAST_POSITION = (1 << 31) - 1
_NO_KEY = torch.iinfo(torch.int64).min  # below any radix key; reads back as _LAST_POSITION


@serves_every_call
def indexer_topk(call: TopK) -> None:
    call.indices.fill_(-1)
    tokens, heads, _ = call.q.shape
    room = call.block_table.shape[1] * call.k_cache.shape[1]
    if not call.top_k or not call.k_cache.shape[0]:
        return
    step = max(1, _VALUES_AT_ONCE // max(heads * _KEYS_AT_ONCE, call.top_k + _KEYS_AT_ONCE))
    spans = zip(pairwise(row_bounds(call).tolist()), call.seq_lens.tolist(), strict=True)
    for sequence, ((begin, end), length) in enumerate(spans):
        if not (0 <= begin < end <= tokens and 0 < length <= room):
            continue
        for start in range(max(begin, end - length), end, step):
            rows = slice(start, min(start + step, end))
            chosen = _select(call, call.block_table[sequence], rows, length - (end - rows.stop))
            call.indices[rows, : chosen.shape[1]] = chosen


def _select(call: TopK, pages: Tensor, rows: slice, length: int) -> Tensor:
    """The result for `rows`, which are the last tokens of the first `length` keys in `pages`."""
    q, weights = call.q[rows].float(), call.head_weights[rows, :, None].float()
    if call.q_scale is not None:
        weights = weights * call.q_scale[rows].float()
    own_positions = torch.arange(length - len(q), length, device=q.device)[:, None]
    best = q.new_empty((len(q), 0), dtype=torch.int64)
    for start in range(0, length, _KEYS_AT_ONCE):
        positions = torch.arange(start, min(start + _KEYS_AT_ONCE, length), device=q.device)
        keys, scales, present = _gather(call, pages, positions)
        radix_keys = _radix_keys(_weighted_products(q, weights, keys) * scales, positions)
        radix_keys.masked_fill_(~present | (positions > own_positions), _NO_KEY)
        best = torch.cat([best, radix_keys], dim=1)
        if best.shape[1] > call.top_k:
            best = best.topk(call.top_k, sorted=False).values
    chosen = (_LAST_POSITION - (best & _LAST_POSITION)).sort().values
    padding, page = chosen == _LAST_POSITION, call.k_cache.shape[1]
    if call.return_slots:
        chosen = pages[chosen.masked_fill(padding, 0) // page].long() * page + chosen % page
    return chosen.masked_fill_(padding, -1)


def _gather(call: TopK, pages: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes and scales at `positions`, and which of them lie in a page of the cache."""
    count, page = call.k_cache.shape[:2]
    blocks = pages[positions // page].long()
    present = (blocks >= 0) & (blocks < count)
    rows = (blocks * present, positions % page)
    codes, scales = split(call.k_cache, call.k_scale_cache)
    gathered = codes.view(torch.int8)[:, :, 0][rows]  # not every device indexes fp8
    return gathered.view(codes.dtype), scales[:, :, 0, 0][rows], present


def _weighted_products(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    """fp32 [queries, keys]: the sum over heads of `weight * relu(q . k)`.

    Heads are added by halving. A library's reduction may order its terms by the column, and then
    equal keys would not tie.
    """
    queries, heads, _ = q.shape
    terms = _products(q.flatten(0, 1), keys).view(queries, heads, len(keys))
    terms.relu_().mul_(weights)
    while heads > 1:
        half = heads // 2
        terms[:, :half] += terms[:, heads - half : heads]
        heads -= half
    return terms[:, :1].sum(1)  # zeros if there is no head


def _products(q: Tensor, keys: Tensor) -> Tensor:
    """fp32 [rows of `q`, keys], the same wherever a query or a key lies.

    A library's order of summing may follow the shapes, so no sum may round. e4m3 values are whole
    multiples of 2^-9 below 2^9, and fp64 holds any sum of their products.
    """
    if keys.dtype == torch.int8:
        return integer_matmul(q, keys.T, torch.float32)
    return (q.double() @ keys.double().T).float()


def _radix_keys(scores: Tensor, positions: Tensor) -> Tensor:
    """NaN counts as minus infinity, and -0 as 0."""
    bits = scores.masked_fill_(scores.isnan(), -torch.inf).view(torch.int32)
    ordered = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return ordered.long() * (1 << 32) + (_LAST_POSITION - positions)
