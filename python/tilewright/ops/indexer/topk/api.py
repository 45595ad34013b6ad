"""The indexer's top-k. docs/indexer_topk.md states its shapes, ties and limits."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.indexer.checks import count_tokens
from tilewright.ops.indexer.topk import cuda, validate
from tilewright.ops.indexer.topk import torch as torch_topk
from tilewright.ops.indexer.topk.calls import TopK

if TYPE_CHECKING:
    from tilewright.ops.indexer.topk.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.indexer.topk.triton.launch")

TOPK = Op(
    "indexer_topk",
    TopK,
    "Tensor q, Tensor? q_scale, Tensor head_weights, Tensor k_cache, Tensor? k_scale_cache, "
    "Tensor block_table, Tensor seq_lens, Tensor? cu_seqlens_q, int top_k, Tensor(a!) indices",
    added=["bool return_slots=False"],
    family="indexer",
    backends={
        "cuda": cuda.indexer_topk,
        "triton": triton.indexer_topk,
        "torch": torch_topk.indexer_topk,
    },
    validate=validate.topk,
    check_indices=validate.topk_indices,
)


def indexer_topk(
    q: Tensor,
    q_scale: Tensor | None,
    head_weights: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    top_k: int = 2048,
    *,
    return_slots: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The positions of each query's `top_k` best keys: int32 [T, top_k], ascending, then -1.

    Sequence i owns the query rows from `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, which are the
    last tokens of its `seq_lens[i]` keys. A query scores each key j up to its own position as
    `k_scale[j] * sum(head_weights[h] * q_scale[h] * relu(q[h] . k[j]))` over the heads h, and ties
    go to the earlier position. Without `cu_seqlens_q`, all sequences have equally many rows.

    With e4m3 queries, `k_cache` is the engines' uint8 pages, `head_weights` is fp32, and `q_scale`
    and `k_scale_cache` are None. `return_slots` gives each key's flat index in the cache in place
    of its position.
    """
    if out is None:
        Checker(TOPK.name).integer("top_k", top_k, min=0)
        out = torch.empty(
            count_tokens(TOPK.name, "q", q), top_k, dtype=torch.int32, device=q.device
        )
    keys = (k_cache, k_scale_cache, block_table, seq_lens)
    TOPK(TopK(q, q_scale, head_weights, *keys, cu_seqlens_q, top_k, out, return_slots), backend)
    return out
