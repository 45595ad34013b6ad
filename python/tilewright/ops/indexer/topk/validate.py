"""What the top-k accepts."""

import math

import torch
from torch import Tensor

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.indexer import checks
from tilewright.ops.indexer.topk.calls import TopK, row_bounds

MAX_POSITIONS = (1 << 31) - 1  # the result is int32


def topk(check: Checker, call: TopK) -> None:
    check.tensor("q", call.q, ["T", "n", "d"], [torch.int8, torch.float8_e4m3fn])
    (tokens, heads, head_dim), is_fp8 = call.q.shape, call.q.dtype != torch.int8
    if is_fp8:
        checks.absent(check, "q_scale", call.q_scale, "in the fp8 format, whose weights hold it")
    else:
        check.tensor("q_scale", call.q_scale, [tokens, heads, 1], [torch.float16])
    weight_dtype = torch.float32 if is_fp8 else torch.float16
    check.tensor("head_weights", call.head_weights, [tokens, heads], [weight_dtype])
    checks.caches(check, call.k_cache, call.k_scale_cache, head_dim, is_fp8=is_fp8, written=False)
    check.tensor("block_table", call.block_table, ["sequences", "pages"], INDEX_DTYPES)
    sequences, pages = call.block_table.shape
    if (room := pages * call.k_cache.shape[1]) > MAX_POSITIONS:
        check.wrong_value("the keys in a row of block_table", f"at most {MAX_POSITIONS}", room)
    check.tensor("seq_lens", call.seq_lens, [sequences], INDEX_DTYPES)
    if call.cu_seqlens_q is not None:
        check.tensor("cu_seqlens_q", call.cu_seqlens_q, [sequences + 1], INDEX_DTYPES)
    elif tokens % sequences if sequences else tokens:
        expected = f"a multiple of the {sequences} sequences, as there is no cu_seqlens_q"
        check.wrong_value("the rows of q", expected, tokens)
    check.flag("return_slots", call.return_slots)
    if call.return_slots and (slots := math.prod(call.k_cache.shape[:2])) > MAX_POSITIONS:
        check.wrong_value("the slots of k_cache", f"at most {MAX_POSITIONS} to be returned", slots)
    check.integer("top_k", call.top_k, min=0)
    check.tensor("out", call.indices, [tokens, call.top_k], [torch.int32], written=True)


def topk_indices(check: Checker, call: TopK) -> None:
    (blocks, page), pages = call.k_cache.shape[:2], call.block_table.shape[1]
    bounds, lengths, tokens = row_bounds(call).long(), call.seq_lens.long(), call.q.shape[0]
    if bounds[0] < 0 or bounds[-1] > tokens or (bounds.diff() < 0).any():
        check.wrong_value("cu_seqlens_q", f"in rising order within [0, {tokens}]", _brief(bounds))
    check.indices("seq_lens", lengths, pages * page + 1)
    if ((lengths > 0) & (lengths < bounds.diff())).any():
        check.wrong_value("seq_lens", "at least each sequence's query rows", _brief(lengths))
    in_use = torch.arange(pages, device=lengths.device) * page < lengths[:, None]
    check.indices("block_table", call.block_table[in_use], blocks)


def _brief(values: Tensor, max_shown: int = 16) -> str:
    return f"{values[:max_shown].tolist()}{' and more' if len(values) > max_shown else ''}"
