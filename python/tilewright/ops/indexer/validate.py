"""What the prolog accepts."""

import torch
from torch import Tensor

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.indexer import checks
from tilewright.ops.indexer.calls import BLOCK, Plain, Prolog, is_fp8, rope_width

_INT8, _BF16, _FP16, _FP32 = [torch.int8], [torch.bfloat16], [torch.float16], [torch.float32]
_E4M3 = [torch.float8_e4m3fn]


def weights(check: Checker, w: Plain | Prolog) -> None:
    check.tensor("wk", w.wk, ["hidden", "d"], _BF16)
    hidden, head_dim = w.wk.shape
    check.tensor("w_proj", w.w_proj, [hidden, "n"], _BF16)
    columns = w.w_proj.shape[1] * head_dim
    check.tensor("w_qb", w.w_qb, ["rank", columns], _INT8 + _E4M3 + _BF16)
    blocks = [-(-size // BLOCK) for size in w.w_qb.shape]
    _scales(check, "w_qb_scale", w.w_qb_scale, w, blocks if is_fp8(w) else [columns, 1])
    check.tensor("ln_gamma", w.ln_gamma, [head_dim], _BF16 + _FP32)
    check.tensor("ln_beta", w.ln_beta, [head_dim], _BF16 + _FP32)
    for name, matrix in (("hadamard_q", w.hadamard_q), ("hadamard_k", w.hadamard_k)):
        if matrix is not None:
            check.tensor(name, matrix, [head_dim, head_dim], _BF16)


def prolog(check: Checker, call: Prolog) -> None:
    weights(check, call)
    (hidden, head_dim), rank = call.wk.shape, len(call.w_qb)
    check.tensor("x", call.x, ["T", hidden], _BF16)
    tokens, fp8 = call.x.shape[0], is_fp8(call)
    check.tensor("q_norm", call.q_norm, [tokens, rank], [call.w_qb.dtype])
    shape = [tokens, -(-rank // BLOCK) if fp8 else 1]
    _scales(check, "q_norm_scale", call.q_norm_scale, call, shape)
    _rope(check, call)
    check.tensor("slots", call.slots, [tokens], INDEX_DTYPES)
    checks.caches(check, call.k_cache, call.k_scale_cache, head_dim, is_fp8=fp8, written=True)
    _outputs(check, call)
    check.epsilon("eps", call.eps)
    check.flag("is_neox", call.is_neox)
    check.flag("power_of_two", call.power_of_two)
    if call.power_of_two and not fp8:
        check.wrong_value("power_of_two", "False in the int8 format", True)


def prolog_indices(check: Checker, call: Prolog) -> None:
    blocks, page = call.k_cache.shape[:2]
    check.indices("slots", call.slots, blocks * page, distinct=True)
    if call.positions is not None:
        check.indices("positions", call.positions, len(call.cos))


def _scales(
    check: Checker, name: str, scales: Tensor | None, w: Plain | Prolog, shape: list[int]
) -> None:
    if w.w_qb.dtype == torch.bfloat16:
        checks.absent(check, name, scales, "if w_qb is bf16")
    else:
        check.tensor(name, scales, shape, _FP32)


def _rope(check: Checker, call: Prolog) -> None:
    tokens, head_dim = call.x.shape[0], call.wk.shape[1]
    if is_fp8(call):
        check.tensor("positions", call.positions, [tokens], INDEX_DTYPES)
        check.tensor("cos", call.cos, ["positions", "rope / 2"], _BF16 + _FP32)
        expected = f"at most half of the head size, {head_dim}"
    else:
        checks.absent(check, "positions", call.positions, "in the int8 format")
        check.tensor("cos", call.cos, [tokens, "rope"], _BF16)
        expected = f"even and at most the head size, {head_dim}"
    if (rope := rope_width(call)) % 2 or rope > head_dim:
        check.wrong_value("the width of cos", expected, call.cos.shape[1])
    check.tensor("sin", call.sin, call.cos.shape, [call.cos.dtype])


def _outputs(check: Checker, call: Prolog) -> None:
    rows, fp8 = [call.x.shape[0], call.w_proj.shape[1]], is_fp8(call)
    check.tensor("out[0]", call.q, [*rows, call.wk.shape[1]], _E4M3 if fp8 else _INT8, written=True)
    if fp8:
        checks.absent(check, "out[1]", call.q_scale, "in the fp8 format")
    else:
        check.tensor("out[1]", call.q_scale, [*rows, 1], _FP16, written=True)
    check.tensor("out[2]", call.head_weights, rows, _FP32 if fp8 else _FP16, written=True)
