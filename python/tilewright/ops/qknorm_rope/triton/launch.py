"""The Triton back end of QK-norm + RoPE: one launch, with no scratch memory."""

from typing import Any

import torch
import triton
from torch import Tensor

from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.qknorm_rope.calls import Rotate, Store, deciding_rows
from tilewright.ops.qknorm_rope.triton.kernels import norm_rotate_store

_ALIGNED_TILE = 1024  # values per warp: four 16-byte loads in flight for each thread
_GENERAL_TILE = 256  # fewer, as each value then has an address of its own to keep in registers
_MIN_PAIRS = 32  # smaller heads share this variant

_NO_STORE_DATA = (None, None, None, None, 1.0, None, 1.0, None)
_NO_STORE_LAYOUT = (0,) * 14


def qknorm_rope(call: Rotate | Store) -> Launch[Rotate | Store]:
    require_triton(call.q.device)
    tokens, q_heads, head_dim = call.q.shape
    pairs = max(_MIN_PAIRS, triton.next_power_of_2(head_dim // 2))
    aligned = _is_aligned(call)
    heads = triton.cdiv(_ALIGNED_TILE if aligned else _GENERAL_TILE, 2 * pairs)
    programs = tokens * (triton.cdiv(q_heads, heads) + triton.cdiv(call.k.shape[1], heads))
    if programs == 0 or head_dim == 0:
        return do_nothing

    run = norm_rotate_store[grid(programs)]
    fixed = (*_layout(call), *_store_layout(call), heads, pairs, call.is_neox, aligned)

    def launch(call: Rotate | Store) -> None:
        floats = float(call.eps), float(call.weight_offset)
        run(*call[:6], *floats, *_store_data(call), *fixed, num_warps=1)

    return on_device(call.q.device, launch)


qknorm_rope_store = qknorm_rope


def _layout(call: Rotate | Store) -> tuple[int, ...]:
    """The kernel's arguments from `q_heads` to `interleaved`."""
    table, positions = call.cos_sin_cache, torch.atleast_2d(call.positions)
    _, height_count, width_count = call.mrope_section or (0, 0, 0)
    # The kernel reads and checks three rows, so a row that has no say is replaced by one that has.
    rows = deciding_rows(call)
    starts = [positions.stride(0) * (row if row in rows else rows[0]) for row in range(3)]
    return (
        call.q.shape[1],
        *call.k.shape[1:],
        table.shape[1] // 2,
        int(call.round_norm),
        *call.q.stride(),
        *call.k.stride(),
        *(0 if weight is None else weight.stride(0) for weight in (call.q_weight, call.k_weight)),
        table.shape[0],
        *table.stride(),
        positions.stride(1),
        *starts,
        height_count,
        width_count,
        int(call.mrope_interleaved),
    )


def _store_layout(call: Rotate | Store) -> tuple[int, ...]:
    """The kernel's arguments from `v_token` to `slots_token`."""
    if not isinstance(call, Store):
        return _NO_STORE_LAYOUT
    return (
        *call.v.stride(),
        *call.k_cache.shape[:2],
        *call.k_cache.stride(),
        *call.v_cache.stride(),
        *call.slots.stride(),
    )


def _store_data(call: Rotate | Store) -> tuple[Any, ...]:
    """The kernel's arguments from `v` to `v_scale_tensor`."""
    if not isinstance(call, Store):
        return _NO_STORE_DATA
    return (
        call.v,
        _fp8_as_bytes(call.k_cache),
        _fp8_as_bytes(call.v_cache),
        call.slots,
        1.0 if call.k_scale is None else float(call.k_scale),
        call.k_scale_tensor,
        1.0 if call.v_scale is None else float(call.v_scale),
        call.v_scale_tensor,
    )


def _fp8_as_bytes(cache: Tensor) -> Tensor:
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def _is_aligned(call: Rotate | Store) -> bool:
    if call.q.shape[2] % 16 or (call.is_neox and call.cos_sin_cache.shape[1] % 16):
        return False
    stored = (call.v, call.k_cache, call.v_cache) if isinstance(call, Store) else ()
    return have_aligned_rows(call.q, call.k, *stored)
