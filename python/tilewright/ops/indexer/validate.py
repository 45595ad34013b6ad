"""What the prolog accepts."""

import torch

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.indexer import checks
from tilewright.ops.indexer.calls import Plain, Prolog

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
    checks.caches(check, call.k_cache, call.k_scale_cache, head_dim, is_fp8=False, written=True)
    check.tensor("out[0]", call.q, [tokens, heads, head_dim], _INT8, written=True)
    check.tensor("out[1]", call.q_scale, [tokens, heads, 1], _FP16, written=True)
    check.tensor("out[2]", call.head_weights, [tokens, heads], _FP16, written=True)
    check.epsilon("eps", call.eps)
    check.flag("is_neox", call.is_neox)


def prolog_indices(check: Checker, call: Prolog) -> None:
    blocks, page = call.k_cache.shape[:2]
    check.indices("slots", call.slots, blocks * page, distinct=True)
