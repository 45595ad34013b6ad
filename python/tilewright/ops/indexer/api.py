"""The lightning indexer's ops. docs/indexer.md states their shapes, roundings and limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker, nonzero_eps
from tilewright._runtime.dispatch import Op
from tilewright.ops.indexer import ascend, validate
from tilewright.ops.indexer.calls import Prolog, TopK
from tilewright.ops.indexer.cuda import launch as cuda
from tilewright.ops.indexer.torch import prolog as torch_prolog
from tilewright.ops.indexer.torch import topk as torch_topk
from tilewright.ops.indexer.weights import IndexerWeights

if TYPE_CHECKING:
    from tilewright.ops.indexer.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.indexer.triton.launch")

PROLOG = Op(
    "indexer_prolog",
    Prolog,
    "Tensor x, Tensor q_norm, Tensor q_norm_scale, Tensor cos, Tensor sin, Tensor slots, "
    "Tensor(a!) k_cache, Tensor(b!) k_scale_cache, "
    "Tensor(c!) q, Tensor(d!) q_scale, Tensor(e!) head_weights, float eps, bool is_neox, "
    "Tensor w_qb, Tensor w_qb_scale, Tensor wk, Tensor w_proj, Tensor ln_gamma, Tensor ln_beta, "
    "Tensor? hadamard_q, Tensor? hadamard_k, str layout, Tensor[] packed",
    family="indexer",
    backends={
        "cuda": cuda.indexer_prolog,
        "triton": triton.indexer_prolog,
        "ascend": ascend.indexer_prolog,
        "torch": torch_prolog.indexer_prolog,
    },
    pools=("k_cache", "k_scale_cache"),
    validate=validate.prolog,
    check_indices=validate.prolog_indices,
)
TOPK = Op(
    "indexer_topk",
    TopK,
    "Tensor q, Tensor q_scale, Tensor head_weights, Tensor k_cache, Tensor k_scale_cache, "
    "Tensor block_table, Tensor seq_lens, Tensor cu_seqlens_q, int top_k, Tensor(a!) indices",
    family="indexer",
    backends={
        "cuda": cuda.indexer_topk,
        "triton": triton.indexer_topk,
        "torch": torch_topk.indexer_topk,
    },
    validate=validate.topk,
    check_indices=validate.topk_indices,
)


def indexer_prolog(
    x: Tensor,
    q_norm: Tensor,
    q_norm_scale: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    w: IndexerWeights,
    *,
    eps: float = 1e-6,
    is_neox: bool = True,
    out: Sequence[Tensor] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Make each token's int8 queries and head weights, and write its int8 key to the cache.

    Returns `q` [T, n, d], `q_scale` [T, n, 1] and `head_weights` [T, n], in the three tensors of
    `out` if given. `slots` [T] holds each token's flat index in the caches. A token whose slot is
    -1, or outside the caches, gets its queries and stores no key.
    """
    if not isinstance(w, IndexerWeights):
        Checker(PROLOG.name).wrong_type("w", "an IndexerWeights", type(w).__name__)
    q, q_scale, head_weights = _new_queries(x, w) if out is None else _three(out)
    inputs = (x, q_norm, q_norm_scale, cos, sin, slots)
    written = (k_cache, k_scale_cache, q, q_scale, head_weights)
    arguments = (*inputs, *written, nonzero_eps(eps), is_neox, *w.plain, w.layout, w.packed)
    PROLOG(Prolog(*arguments), backend)
    return q, q_scale, head_weights


def indexer_topk(
    q: Tensor,
    q_scale: Tensor,
    head_weights: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    cu_seqlens_q: Tensor,
    top_k: int = 2048,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """The positions of each query's `top_k` best keys: int32 [T, top_k], ascending, then -1.

    Sequence i owns the query rows from `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, which are the
    last tokens of its `seq_lens[i]` keys. A query scores each key j up to its own position as
    `k_scale[j] * sum(head_weights[h] * q_scale[h] * relu(q[h] . k[j]))` over the heads h, and ties
    go to the earlier position.
    """
    if out is None:
        Checker(TOPK.name).integer("top_k", top_k, min=0)
        out = torch.empty(_tokens(TOPK.name, "q", q), top_k, dtype=torch.int32, device=q.device)
    keys = (k_cache, k_scale_cache, block_table, seq_lens)
    TOPK(TopK(q, q_scale, head_weights, *keys, cu_seqlens_q, top_k, out), backend)
    return out


def _new_queries(x: Tensor, w: IndexerWeights) -> tuple[Tensor, Tensor, Tensor]:
    """Sizes go one by one, which torch parses faster than a tuple."""
    wk, tokens, heads = w.plain.wk, _tokens(PROLOG.name, "x", x), w.plain.w_proj.shape[1]
    return (
        wk.new_empty(tokens, heads, wk.shape[1], dtype=torch.int8),
        wk.new_empty(tokens, heads, 1, dtype=torch.float16),
        wk.new_empty(tokens, heads, dtype=torch.float16),
    )


def _tokens(op: str, name: str, tensor: Tensor) -> int:
    """Just enough checking to allocate the outputs. The op does the rest."""
    if not isinstance(tensor, Tensor):
        Checker(op).wrong_type(name, "a tensor", type(tensor).__name__)
    return tensor.shape[0] if tensor.ndim else 0


def _three(out: Sequence[Tensor]) -> Sequence[Tensor]:
    expected = "a tuple of three tensors: q, q_scale and head_weights"
    if not isinstance(out, (list, tuple)):
        Checker(PROLOG.name).wrong_type("out", expected, type(out).__name__)
    if len(out) != 3:
        Checker(PROLOG.name).wrong_value("out", expected, f"{len(out)} items")
    return out
