"""The prolog in Triton: two launches, with the fp32 parts of the projection of x between them."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, knobs

from tilewright._runtime import modes
from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, on_device, require_e4m3
from tilewright.ops.indexer import layout, pages
from tilewright.ops.indexer.calls import (
    Plain,
    Prolog,
    head_weight_factor,
    is_fp8,
    rope_width,
)
from tilewright.ops.indexer.triton import config
from tilewright.ops.indexer.triton.prolog import encode_heads, project_hidden
from tilewright.ops.indexer.triton.sizes import (
    Gpu,
    Sizes,
    are_aligned,
    gpu_of,
    served_sizes,
)


def pack(w: Plain) -> list[Tensor]:
    _served_sizes(w)
    return layout.pack(w)


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    device, (tokens, hidden) = call.x.device, call.x.shape
    sizes = _served_sizes(call)
    layout.require(call.layout)
    if tokens == 0:
        return do_nothing
    gpu, invariant = gpu_of(device), modes.batch_invariant
    codes, scales = pages.split(call.k_cache, call.k_scale_cache)
    aligned = are_aligned([call.x, call.q_norm, call.cos, call.sin, call.q, codes[:, :, 0]])
    tiles = config.prolog_tiles(tokens, usual=aligned and sizes.usual, invariant=invariant)
    parts = config.k_parts(tiles, tokens, hidden, gpu, invariant=invariant)
    key, query = tiles.key, config.for_operands(tiles.query, call.q_norm.dtype)
    columns = sizes.WIDTH + sizes.HEAD_COLUMNS
    overlap = gpu.hopper and not knobs.runtime.interpret

    project = project_hidden[grid(cdiv(tokens, key.tokens) * parts, tokens)]
    project_layout = (tokens, parts, *call.x.stride())
    project_options = {
        "HIDDEN": hidden,
        "PITCH": layout.pitch(hidden),
        "WIDTH": sizes.WIDTH,
        "HEAD_COLUMNS": sizes.HEAD_COLUMNS,
        "ALIGNED": aligned,
        "OVERLAP": overlap,
        **_tile_options(key, 2 * (key.tokens + columns), gpu),
    }

    programs = cdiv(tokens, query.tokens) * sizes.HEADS + cdiv(tokens, tiles.finished_tokens)
    encode = encode_heads[grid(programs)]
    blocks, page = call.k_cache.shape[:2]
    encode_layout = (
        *(head_weight_factor(*call.q.shape[1:]), tokens, parts, blocks * page, max(page, 1)),
        *(len(call.cos), *call.q_norm.stride(), *_strides(call.q_norm_scale, 2)),
        *(*call.cos.stride(), *call.sin.stride(), *_strides(call.positions, 1)),
        *(*call.slots.stride(), *_strides(codes, 2), codes.stride(3), *_strides(scales, 2)),
        *(*call.q.stride(), *_strides(_query_scales(call), 2), *call.head_weights.stride()),
    )
    encode_options = {
        "RANK": len(call.w_qb),
        "PITCH": layout.pitch(len(call.w_qb)),
        **sizes._asdict(),
        "ROPE": rope_width(call),
        "NEOX": call.is_neox,
        "POWER_OF_TWO": call.power_of_two,
        "MIX_QUERIES": call.hadamard_q is not None,
        "MIX_KEYS": call.hadamard_k is not None,
        "KEY_TOKENS": tiles.finished_tokens,
        "PARTS_AT_ONCE": tiles.parts_at_once,
        "ALIGNED": aligned,
        "OVERLAP": overlap,
        **_tile_options(query, call.q_norm.itemsize * (query.tokens + sizes.WIDTH), gpu),
        "launch_pdl": overlap,
        "enable_fp_fusion": False,
    }

    def launch(call: Prolog) -> None:
        of_hidden, *weights = call.packed
        partials = call.x.new_empty((tokens, parts, columns), dtype=torch.float32)
        project(call.x, of_hidden, partials, *project_layout, **project_options)
        inputs = (call.q_norm, call.q_norm_scale, call.cos, call.sin, call.positions, call.slots)
        caches = pages.split(call.k_cache, call.k_scale_cache)
        outputs = (*caches, call.q, _query_scales(call), call.head_weights)
        data = (*inputs, *outputs, *weights, partials, float(call.eps))
        encode(*data, *encode_layout, **encode_options)

    return on_device(device, launch)


def _served_sizes(w: Plain | Prolog) -> Sizes:
    sizes = served_sizes(w.wk.device, w.w_proj.shape[1], w.wk.shape[1])
    if is_fp8(w):
        require_e4m3(w.wk.device)
    return sizes


def _query_scales(call: Prolog) -> Tensor:
    return call.head_weights if call.q_scale is None else call.q_scale


def _strides(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    return (0,) * axes if tensor is None else tensor.stride()[:axes]


def _tile_options(tile: config.Tile, bytes_per_k: int, gpu: Gpu) -> dict[str, Any]:
    """`bytes_per_k` is what one step of 1 along K takes in shared memory."""
    stages = min(tile.stages, gpu.shared_bytes // (tile.block_k * bytes_per_k))
    return {
        "TOKENS": tile.tokens,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.warps,
        "num_stages": stages,
        "maxnreg": tile.registers if gpu.hopper else None,
    }
