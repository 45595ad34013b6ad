"""QK-norm + RoPE on Hopper: describes a call to the kernel in csrc/qknorm_rope/cuda."""

from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import native
from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
)
from tilewright._runtime.binding import stream_reader
from tilewright.ops.qknorm_rope.calls import Rotate, Store, deciding_rows, row_of_each_frequency

_MAX_COUNT = 1 << 30  # heads, positions or slots: the kernel counts them in 32 bits
_FORMATS = {torch.bfloat16: "BF16", torch.float16: "FP16", torch.float8_e4m3fn: "FP8"}


def qknorm_rope(call: Rotate) -> Launch[Rotate]:
    return _prepare(call)


def qknorm_rope_store(call: Store) -> Launch[Store]:
    return _prepare(call)


def _prepare(call: Rotate | Store) -> Launch[Rotate | Store]:
    require_hopper(call.q.device)
    extension = native.load("qknorm_rope")
    tokens, q_heads, head_dim = call.q.shape
    heads = tokens * (q_heads + call.k.shape[1] * (2 if isinstance(call, Store) else 1))
    if not heads * head_dim:
        return do_nothing
    if heads > _MAX_COUNT:
        raise Declined(f"it takes up to {_MAX_COUNT} heads in all, not {heads}")

    params = extension.Params()
    _describe_rotation(extension, params, call)
    rows = [call.q, call.k, call.q_weight, call.k_weight, call.cos_sin_cache]
    if isinstance(call, Store):
        _describe_store(extension, params, call)
        rows += [call.v, call.k_cache, call.v_cache]
    vectorised = in_vectors(rows, 8) and not params.head_dim % 16 and not params.rope_dim % 16
    params.rounds = _heads_per_group(heads * head_dim)
    return extension.prepare(
        params,
        is_bf16=call.q.dtype == torch.bfloat16,
        vectorised=vectorised,
        stores=isinstance(call, Store),
        device=call.q.device.index,
        stream=stream_reader(call.q.device.index),
    )


def _heads_per_group(values: int) -> int:
    """More heads share a lane group's set-up, and fewer end sooner."""
    return 1 if values < 1 << 19 else 2


def _describe_rotation(extension: Any, params: Any, call: Rotate | Store) -> None:
    params.tokens, _, params.head_dim = call.q.shape
    params.is_neox, params.round_norm = call.is_neox, call.round_norm
    for part, heads, weight in (
        (params.q, call.q, call.q_weight),
        (params.k, call.k, call.k_weight),
    ):
        _describe_heads(part, heads)
        part.weight_stride, part.weight_is_fp32 = weight.stride(0), weight.dtype == torch.float32
    length, params.rope_dim = call.cos_sin_cache.shape
    params.table.row_stride, params.table.stride = call.cos_sin_cache.stride()
    params.table.is_fp32 = call.cos_sin_cache.dtype == torch.float32
    _describe_indices(params.positions, call.positions, length, "positions")
    if call.mrope_section is not None:
        deciding = sum(1 << row for row in deciding_rows(call))
        params.sections = extension.Sections(row_of_each_frequency(call), deciding)


def _describe_store(extension: Any, params: Any, call: Store) -> None:
    _describe_heads(params.v, call.v)
    blocks, block_size = call.k_cache.shape[:2]
    _describe_indices(params.slots, call.slots, blocks * block_size, "cache slots")
    params.block_size = block_size if blocks else 0
    params.cache_format = getattr(extension.Format, _FORMATS[call.k_cache.dtype])
    for cache, tensor in ((params.k.cache, call.k_cache), (params.v.cache, call.v_cache)):
        cache.block_stride, cache.token_stride, cache.head_stride, cache.stride = tensor.stride()


def _describe_heads(part: Any, heads: Tensor) -> None:
    part.token_stride, part.head_stride, part.stride = heads.stride()
    part.heads = heads.shape[1]


def _describe_indices(indices: Any, tensor: Tensor, limit: int, what: str) -> None:
    if limit > _MAX_COUNT:
        raise Declined(f"it takes up to {_MAX_COUNT} {what}, not {limit}")
    indices.row_stride, indices.stride = tensor.stride(0), tensor.stride(-1)
    indices.is_int64, indices.limit = tensor.dtype == torch.int64, limit
