"""What the indexer's ops accept."""

import torch
from torch import Tensor

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.indexer.calls import Plain, Prolog, TopK

MAX_POSITIONS = (1 << 31) - 1  # the result is int32
_INT8, _BF16, _FP16, _FP32 = [torch.int8], [torch.bfloat16], [torch.float16], [torch.float32]


def weights(check: Checker, w: Plain | Prolog) -> None:
    check.tensor("wk", w.wk, ["hidden", "d"], _BF16)
    hidden, head_dim = w.wk.shape
    check.tensor("w_proj", w.w_proj, [hidden, "n"], _BF16)
    columns = w.w_proj.shape[1] * head_dim
    check.tensor("w_qb", w.w_qb, ["rank", columns], _INT8)
    check.tensor("w_qb_scale", w.w_qb_scale, [columns, 1], _FP32)
    check.tensor("ln_gamma", w.ln_gamma, [head_dim], _BF16 + _FP32)
    check.tensor("ln_beta", w.ln_beta, [head_dim], _BF16 + _FP32)
    for name, matrix in (("hadamard_q", w.hadamard_q), ("hadamard_k", w.hadamard_k)):
        if matrix is not None:
            check.tensor(name, matrix, [head_dim, head_dim], _BF16)


def prolog(check: Checker, call: Prolog) -> None:
    weights(check, call)
    (hidden, head_dim), heads = call.wk.shape, call.w_proj.shape[1]
    check.tensor("x", call.x, ["T", hidden], _BF16)
    tokens = call.x.shape[0]
    check.tensor("q_norm", call.q_norm, [tokens, call.w_qb.shape[0]], _INT8)
    check.tensor("q_norm_scale", call.q_norm_scale, [tokens, 1], _FP32)
    check.tensor("cos", call.cos, [tokens, "rope"], _BF16)
    rope = call.cos.shape[1]
    if rope % 2 or rope > head_dim:
        check.wrong_value("the width of cos", f"even and at most the head size, {head_dim}", rope)
    check.tensor("sin", call.sin, [tokens, rope], _BF16)
    check.tensor("slots", call.slots, [tokens], INDEX_DTYPES)
    _caches(check, call, head_dim, written=True)
    check.tensor("out[0]", call.q, [tokens, heads, head_dim], _INT8, written=True)
    check.tensor("out[1]", call.q_scale, [tokens, heads, 1], _FP16, written=True)
    check.tensor("out[2]", call.head_weights, [tokens, heads], _FP16, written=True)
    check.epsilon("eps", call.eps)
    check.flag("is_neox", call.is_neox)


def prolog_indices(check: Checker, call: Prolog) -> None:
    blocks, page = call.k_cache.shape[:2]
    check.indices("slots", call.slots, blocks * page, distinct=True)


def topk(check: Checker, call: TopK) -> None:
    check.tensor("q", call.q, ["T", "n", "d"], _INT8)
    tokens, heads, head_dim = call.q.shape
    check.tensor("q_scale", call.q_scale, [tokens, heads, 1], _FP16)
    check.tensor("head_weights", call.head_weights, [tokens, heads], _FP16)
    _caches(check, call, head_dim, written=False)
    check.tensor("block_table", call.block_table, ["sequences", "pages"], INDEX_DTYPES)
    sequences, pages = call.block_table.shape
    if (room := pages * call.k_cache.shape[1]) > MAX_POSITIONS:
        check.wrong_value("the keys in a row of block_table", f"at most {MAX_POSITIONS}", room)
    check.tensor("seq_lens", call.seq_lens, [sequences], INDEX_DTYPES)
    check.tensor("cu_seqlens_q", call.cu_seqlens_q, [sequences + 1], INDEX_DTYPES)
    check.integer("top_k", call.top_k, min=0)
    check.tensor("out", call.indices, [tokens, call.top_k], [torch.int32], written=True)


def topk_indices(check: Checker, call: TopK) -> None:
    (blocks, page), pages = call.k_cache.shape[:2], call.block_table.shape[1]
    bounds, lengths, tokens = call.cu_seqlens_q.long(), call.seq_lens.long(), call.q.shape[0]
    if bounds[0] < 0 or bounds[-1] > tokens or (bounds.diff() < 0).any():
        check.wrong_value("cu_seqlens_q", f"in rising order within [0, {tokens}]", _brief(bounds))
    check.indices("seq_lens", lengths, pages * page + 1)
    if ((lengths > 0) & (lengths < bounds.diff())).any():
        check.wrong_value("seq_lens", "at least each sequence's query rows", _brief(lengths))
    in_use = torch.arange(pages, device=lengths.device) * page < lengths[:, None]
    check.indices("block_table", call.block_table[in_use], blocks)


def _caches(check: Checker, call: Prolog | TopK, head_dim: int, *, written: bool) -> None:
    check.tensor("k_cache", call.k_cache, ["blocks", "page", 1, head_dim], _INT8, written=written)
    shape = [*call.k_cache.shape[:2], 1, 1]
    check.tensor("k_scale_cache", call.k_scale_cache, shape, _FP16, written=written)


def _brief(values: Tensor, max_shown: int = 16) -> str:
    return f"{values[:max_shown].tolist()}{' and more' if len(values) > max_shown else ''}"
