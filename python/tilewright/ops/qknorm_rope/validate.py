"""What the QK-norm + RoPE ops accept."""

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.qknorm_rope.calls import Rotate, Store, deciding_rows

QKNORM_ROPE_MAX_HEAD_DIM = 512
_FP8 = torch.float8_e4m3fn


def rotate(check: Checker, call: Rotate | Store) -> None:
    check.tensor("q", call.q, ["T", "Hq", "D"], HALF_DTYPES, written=True)
    tokens, _, head_dim = call.q.shape
    if head_dim % 2 or head_dim > QKNORM_ROPE_MAX_HEAD_DIM:
        expected = f"even and at most {QKNORM_ROPE_MAX_HEAD_DIM}"
        check.wrong_value("the head size of q", expected, head_dim)
    check.tensor("k", call.k, [tokens, "Hk", head_dim], [call.q.dtype], written=True)
    same_or_fp32 = (call.q.dtype, torch.float32)
    for name, weight in ("q_weight", call.q_weight), ("k_weight", call.k_weight):
        if weight is not None:
            check.tensor(name, weight, [head_dim], same_or_fp32)
    check.tensor("cos_sin_cache", call.cos_sin_cache, ["positions", "rope_dim"], same_or_fp32)
    check.flag("is_neox", call.is_neox)
    check.epsilon("eps", call.eps)
    check.number("weight_offset", call.weight_offset)
    check.flag("round_norm", call.round_norm)
    _rope_dim(check, call)
    _positions(check, call)


def rotate_indices(check: Checker, call: Rotate | Store) -> None:
    positions = torch.atleast_2d(call.positions)[deciding_rows(call)]
    check.indices("positions", positions, call.cos_sin_cache.shape[0])


def store(check: Checker, call: Store) -> None:
    rotate(check, call)
    tokens, heads, head_dim = call.k.shape
    check.tensor("v", call.v, call.k.shape, [call.q.dtype])
    shape: list[int | str] = ["blocks", "block_size", heads, head_dim]
    check.tensor("k_cache", call.k_cache, shape, (*HALF_DTYPES, _FP8), written=True)
    check.tensor("v_cache", call.v_cache, call.k_cache.shape, [call.k_cache.dtype], written=True)
    check.tensor("slots", call.slots, [tokens], INDEX_DTYPES)
    _scale(check, "k_scale", call.k_scale, call.k_scale_tensor, call.k_cache.dtype)
    _scale(check, "v_scale", call.v_scale, call.v_scale_tensor, call.v_cache.dtype)


def store_indices(check: Checker, call: Store) -> None:
    rotate_indices(check, call)
    blocks, block_size = call.k_cache.shape[:2]
    check.indices("slots", call.slots, blocks * block_size, distinct=True)


def _rope_dim(check: Checker, call: Rotate | Store) -> None:
    width, head_dim = call.cos_sin_cache.shape[1], call.q.shape[2]
    if width % 2 or width > head_dim:
        expected = f"even and at most the head size, {head_dim}"
        check.wrong_value("the width of cos_sin_cache (rope_dim)", expected, width)
    if call.rope_dim is not None:
        check.integer("rope_dim", call.rope_dim, min=0)
        if call.rope_dim != width:
            check.wrong_value("rope_dim", f"{width}, the width of cos_sin_cache", call.rope_dim)


def _positions(check: Checker, call: Rotate | Store) -> None:
    tokens, section = call.q.shape[0], call.mrope_section
    check.flag("mrope_interleaved", call.mrope_interleaved)
    if section is None:
        if call.mrope_interleaved:
            check.wrong_value("mrope_section", "given with mrope_interleaved", None)
        if isinstance(call.positions, Tensor) and call.positions.shape == (3, tokens):
            check.wrong_value("mrope_section", "given with three rows of positions", None)
        check.tensor("positions", call.positions, [tokens], INDEX_DTYPES)
        return
    if not isinstance(section, list | tuple):
        check.wrong_type("mrope_section", "a list or tuple of ints", type(section).__name__)
    for row, count in enumerate(section):
        check.integer(f"mrope_section[{row}]", count, min=0)
    frequencies = call.cos_sin_cache.shape[1] // 2
    if len(section) != 3 or sum(section) != frequencies:
        expected = f"three counts that add up to rope_dim / 2, {frequencies}"
        check.wrong_value("mrope_section", expected, list(section))
    check.tensor("positions", call.positions, [3, tokens], INDEX_DTYPES)


def _scale(
    check: Checker, name: str, number: float | None, tensor: Tensor | None, cache: torch.dtype
) -> None:
    if number is None and tensor is None:
        return
    if cache != _FP8:
        got = number if tensor is None else "a tensor"
        check.wrong_value(name, f"None with a {cache} cache, as only fp8 is scaled", got)
    if number is not None and tensor is not None:
        check.wrong_value(name, "a float or a tensor", "both")
    if number is not None:
        check.divisor(name, number)
    if tensor is not None:
        check.tensor(name, tensor, [1] * tensor.dim(), [torch.float32])
