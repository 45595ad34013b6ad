"""The Triton back end of the lightning indexer.

The prolog is two launches, with the fp32 parts of the projection of x between them. The top-k is
two launches for each batch of query rows whose scores fit its scratch memory.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, knobs

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.indexer import layout, scratch
from tilewright.ops.indexer.calls import Plain, Prolog, TopK, head_weight_factor
from tilewright.ops.indexer.triton import config
from tilewright.ops.indexer.triton.prolog import encode_heads, project_hidden
from tilewright.ops.indexer.triton.score import score_keys
from tilewright.ops.indexer.triton.select import MARKS_IN_WORD, select_keys


class _Sizes(NamedTuple):
    """The heads and their size, each beside what tiles pad it to. Named as the kernels do."""

    HEADS: int
    HEAD_COLUMNS: int
    HEAD_DIM: int
    WIDTH: int

    @property
    def usual(self) -> bool:
        return self.HEADS <= 64 and self.HEAD_DIM <= 128


def pack(w: Plain) -> list[Tensor]:
    _served_sizes(w.wk.device, w.w_proj.shape[1], w.wk.shape[1])
    return layout.pack(w)


def indexer_prolog(call: Prolog) -> Launch[Prolog]:
    device, (tokens, hidden) = call.x.device, call.x.shape
    sizes = _served_sizes(device, *call.q.shape[1:])
    layout.require(call.layout)
    if tokens == 0:
        return do_nothing
    gpu, invariant = _gpu(device), modes.batch_invariant
    aligned = _aligned([call.x, call.q_norm, call.cos, call.sin, call.q, call.k_cache[:, :, 0]])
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
        *(*_cache_strides(call), *_query_strides(call)),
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


def indexer_topk(call: TopK) -> Launch[TopK]:
    device, tokens = call.q.device, len(call.q)
    sizes = _served_sizes(device, *call.q.shape[1:])
    (blocks, page), sequences = call.k_cache.shape[:2], len(call.block_table)
    room = scratch.served_room(call)
    if call.indices.numel() == 0:
        return do_nothing
    if 0 in (blocks, room, sequences):
        return _choose_no_keys
    grid(tokens, sequences, call.top_k)
    gpu, aligned = _gpu(device), _aligned([call.q, call.k_cache[:, :, 0]])
    usual, invariant = aligned and sizes.usual, modes.batch_invariant
    tiles = config.score_tiles(tokens, usual=usual, invariant=invariant)
    queries = min(tiles.columns // sizes.HEAD_COLUMNS, config.MAX_QUERIES)
    shortlist, warps, registers = config.select_tiles(call.top_k)

    pitch = cdiv(room, tiles.keys) * tiles.keys
    widths = (pitch, 1, pitch // MARKS_IN_WORD.value, shortlist)  # of the four scratch tensors
    batch = _rows_at_once(tokens, queries, row_bytes=4 * sum(widths))
    parts = config.key_parts(tiles, cdiv(batch, queries), room, gpu)
    score_layout = (
        *(parts, tokens, sequences, room, blocks, pitch),
        *(*_query_strides(call), *_cache_strides(call), *call.block_table.stride()),
        *(*call.seq_lens.stride(), *call.cu_seqlens_q.stride()),
    )
    score_options = {
        **sizes._asdict(),
        "PAGE": page,
        "QUERIES": queries,
        "KEYS": tiles.keys,
        "MIN_STEPS": config.MIN_SPAN // tiles.keys,
        "ALIGNED": aligned,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }
    select_layout = (call.top_k, pitch, *call.indices.stride(), shortlist)

    def launch(call: TopK) -> None:
        radix_keys, visible, *lists = (call.indices.new_empty((batch, width)) for width in widths)
        inputs = (call.q, call.q_scale, call.head_weights, call.k_cache, call.k_scale_cache)
        paging = (call.block_table, call.seq_lens, call.cu_seqlens_q)
        for first in range(0, tokens, batch):
            rows = min(batch, tokens - first)
            score, select = score_keys[(cdiv(rows, queries) * parts,)], select_keys[(rows,)]
            score(
                *inputs, *paging, radix_keys, visible, first, rows, *score_layout, **score_options
            )
            data = (radix_keys, visible, *lists, call.indices, first)
            select(*data, *select_layout, num_warps=warps, maxnreg=registers)

    return on_device(device, launch)


def _choose_no_keys(call: TopK) -> None:
    call.indices.fill_(-1)


def _rows_at_once(tokens: int, queries: int, row_bytes: int) -> int:
    """Batches of equal size that fit the scratch memory, in whole tiles of queries if one fits."""
    fitting = scratch.SCRATCH_BYTES // row_bytes
    unit = queries if fitting >= queries else 1
    units = cdiv(tokens, unit)
    return int(min(cdiv(units, cdiv(units, fitting // unit)) * unit, tokens))


def _served_sizes(device: torch.device, heads: int, head_dim: int) -> _Sizes:
    require_triton(device)
    if device.type == "cuda" and torch.version.hip:
        raise Declined("it needs an NVIDIA GPU")
    # A Hadamard matrix past 128 takes 128 KiB of shared memory.
    widest = config.MAX_HEAD_DIM if _gpu(device).shared_bytes >= 160 << 10 else 128
    if heads > config.MAX_HEADS or head_dim > widest:
        needed = f"up to {config.MAX_HEADS} heads of up to {widest} values"
        raise Declined(f"it needs {needed}, and got {heads} of {head_dim}")
    return _Sizes(heads, layout.head_columns(heads), head_dim, layout.width(head_dim))


def _gpu(device: torch.device) -> config.Gpu:
    """The interpreter divides the work as an H100 would."""
    if device.type != "cuda":
        return config.H100
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs omit the opt-in limit
    return config.Gpu(gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.major >= 9)


def _tile_options(tile: config.Tile, bytes_per_k: int, gpu: config.Gpu) -> dict[str, Any]:
    """`bytes_per_k` is what one step of 1 along K takes in shared memory."""
    stages = min(tile.stages, gpu.shared_bytes // (tile.block_k * bytes_per_k))
    return {
        "TOKENS": tile.tokens,
        "BLOCK_K": tile.block_k,
        "num_warps": tile.warps,
        "num_stages": stages,
        "maxnreg": tile.registers if gpu.hopper else None,
    }


def _query_strides(call: Prolog | TopK) -> tuple[int, ...]:
    return *call.q.stride(), *call.q_scale.stride()[:2], *call.head_weights.stride()


def _cache_strides(call: Prolog | TopK) -> tuple[int, ...]:
    return *call.k_cache.stride()[:2], call.k_cache.stride(3), *call.k_scale_cache.stride()[:2]


def _aligned(tensors: Iterable[Tensor]) -> bool:
    return have_aligned_rows(*(x for x in tensors if x.numel()))
