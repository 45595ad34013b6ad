"""The indexer's prolog. docs/indexer.md states its shapes, roundings and limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker, nonzero_eps
from tilewright._runtime.dispatch import Op
from tilewright.ops.indexer import ascend, validate
from tilewright.ops.indexer import torch as torch_prolog
from tilewright.ops.indexer.calls import Prolog, is_fp8
from tilewright.ops.indexer.checks import count_tokens
from tilewright.ops.indexer.cuda import launch as cuda
from tilewright.ops.indexer.weights import IndexerWeights

if TYPE_CHECKING:
    from tilewright.ops.indexer.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.indexer.triton.launch")

PROLOG = Op(
    "indexer_prolog",
    Prolog,
    "Tensor x, Tensor q_norm, Tensor? q_norm_scale, Tensor cos, Tensor sin, Tensor slots, "
    "Tensor(a!) k_cache, Tensor(b!)? k_scale_cache, "
    "Tensor(c!) q, Tensor(d!)? q_scale, Tensor(e!) head_weights, float eps, bool is_neox, "
    "Tensor w_qb, Tensor? w_qb_scale, Tensor wk, Tensor w_proj, Tensor ln_gamma, Tensor ln_beta, "
    "Tensor? hadamard_q, Tensor? hadamard_k, str layout, Tensor[] packed",
    added=["Tensor? positions=None", "bool power_of_two=False"],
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


def indexer_prolog(
    x: Tensor,
    q_norm: Tensor,
    q_norm_scale: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    k_cache: Tensor,
    k_scale_cache: Tensor | None,
    w: IndexerWeights,
    *,
    positions: Tensor | None = None,
    eps: float = 1e-6,
    is_neox: bool = True,
    power_of_two: bool = False,
    out: Sequence[Any] | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Make each token's quantised queries and its head weights, and write its key to the cache.

    Returns `q` [T, n, d], `q_scale` [T, n, 1] and `head_weights` [T, n], in the three tensors of
    `out` if given. `slots` [T] holds each token's flat index in the caches. A token whose slot is
    -1, or outside the caches, gets its queries and stores no key.

    An int8 `w_qb` means the int8 format. One in e4m3 or bf16 means the engines' fp8 format: `cos`
    and `sin` are tables that `positions` index, `k_cache` is pages of bytes that hold the scales
    too, and `head_weights` include the queries' scales. `k_scale_cache` and `q_scale` are None.
    """
    if not isinstance(w, IndexerWeights):
        Checker(PROLOG.name).wrong_type("w", "an IndexerWeights", type(w).__name__)
    q, q_scale, head_weights = _new_queries(x, w) if out is None else _three(out)
    inputs = (x, q_norm, q_norm_scale, cos, sin, slots)
    written = (k_cache, k_scale_cache, q, q_scale, head_weights)
    arguments = (*inputs, *written, nonzero_eps(eps), is_neox, *w.plain, w.layout, w.packed)
    PROLOG(Prolog(*arguments, positions, power_of_two), backend)
    return q, q_scale, head_weights


def _new_queries(x: Tensor, w: IndexerWeights) -> tuple[Tensor, Tensor | None, Tensor]:
    """Sizes go one by one, which torch parses faster than a tuple."""
    wk, tokens, heads = w.plain.wk, count_tokens(PROLOG.name, "x", x), w.plain.w_proj.shape[1]
    if is_fp8(w.plain):
        q = wk.new_empty(tokens, heads, wk.shape[1], dtype=torch.float8_e4m3fn)
        return q, None, wk.new_empty(tokens, heads, dtype=torch.float32)
    return (
        wk.new_empty(tokens, heads, wk.shape[1], dtype=torch.int8),
        wk.new_empty(tokens, heads, 1, dtype=torch.float16),
        wk.new_empty(tokens, heads, dtype=torch.float16),
    )


def _three(out: Sequence[Any]) -> Sequence[Any]:
    expected = "a tuple of three tensors: q, q_scale and head_weights"
    if not isinstance(out, (list, tuple)):
        Checker(PROLOG.name).wrong_type("out", expected, type(out).__name__)
    if len(out) != 3:
        Checker(PROLOG.name).wrong_value("out", expected, f"{len(out)} items")
    return out
