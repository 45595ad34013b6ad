"""The prolog in Triton: two launches, with the fp32 parts of the projection of x between them."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, knobs

from tilewright._runtime import modes
from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, on_device
from tilewright.ops.indexer import layout
from tilewright.ops.indexer.calls import Plain, Prolog, head_weight_factor
from tilewright.ops.indexer.triton import config
from tilewright.ops.indexer.triton.prolog import encode_heads, project_hidden
from tilewright.ops.indexer.triton.sizes import (
    Gpu,
    are_aligned,
    cache_strides,
    gpu_of,
    query_strides,
    served_sizes,
)


def pack(w: Plain) -> list[Tensor]:
    served_sizes(w.wk.device, w.w_proj.shape[1], w.wk.shape[1])
    return layout.pack(w)


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    device, (tokens, hidden) = call.x.device, call.x.shape
    sizes = served_sizes(device, *call.q.shape[1:])
    layout.require(call.layout)
    if tokens == 0:
        return do_nothing
    gpu, invariant = gpu_of(device), modes.batch_invariant
    aligned = are_aligned([call.x, call.q_norm, call.cos, call.sin, call.q, call.k_cache[:, :, 0]])
    tiles = config.prolog_tiles(tokens, usual=aligned and sizes.usual, invariant=invariant)
    parts = config.k_parts(tiles, tokens, hidden, gpu, invariant=invariant)
    key, query, columns = tiles.key, tiles.query, sizes.WIDTH + sizes.HEAD_COLUMNS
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
        *(*call.q_norm.stride(), call.q_norm_scale.stride(0)),
        *(*call.cos.stride(), *call.sin.stride(), *call.slots.stride()),
        *(*cache_strides(call), *query_strides(call)),
    )
    encode_options = {
        "RANK": len(call.w_qb),
        "PITCH": layout.pitch(len(call.w_qb)),
        **sizes._asdict(),
        "ROPE": call.cos.shape[1],
        "NEOX": call.is_neox,
        "MIX_QUERIES": call.hadamard_q is not None,
        "MIX_KEYS": call.hadamard_k is not None,
        "KEY_TOKENS": tiles.finished_tokens,
        "PARTS_AT_ONCE": tiles.parts_at_once,
        "ALIGNED": aligned,
        "OVERLAP": overlap,
        **_tile_options(query, query.tokens + sizes.WIDTH, gpu),
        "launch_pdl": overlap,
        "enable_fp_fusion": False,
    }

    def launch(call: Prolog) -> None:
        of_hidden, *weights = call.packed
        partials = call.x.new_empty((tokens, parts, columns), dtype=torch.float32)
        project(call.x, of_hidden, partials, *project_layout, **project_options)
        inputs = (call.q_norm, call.q_norm_scale, call.cos, call.sin, call.slots)
        outputs = (call.k_cache, call.k_scale_cache, call.q, call.q_scale, call.head_weights)
        data = (*inputs, *outputs, *weights, partials, float(call.eps))
        encode(*data, *encode_layout, **encode_options)

    return on_device(device, launch)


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
