"""The top-k in Triton: two launches for each batch of rows whose scores fit its scratch memory."""

from torch import Tensor
from triton import cdiv

from tilewright._runtime import modes
from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, on_device, require_e4m3
from tilewright.ops.indexer import pages
from tilewright.ops.indexer.topk import scratch
from tilewright.ops.indexer.topk.calls import TopK
from tilewright.ops.indexer.topk.triton import config
from tilewright.ops.indexer.topk.triton.score import score_keys
from tilewright.ops.indexer.topk.triton.select import MARKS_IN_WORD, select_keys
from tilewright.ops.indexer.triton.sizes import are_aligned, gpu_of, served_sizes


def indexer_topk(call: TopK) -> Launch[TopK]:
    device, tokens = call.q.device, len(call.q)
    sizes = served_sizes(device, *call.q.shape[1:])
    if call.q_scale is None:
        require_e4m3(device)
    keys, scales = (view[:, :, 0] for view in pages.split(call.k_cache, call.k_scale_cache))
    (blocks, page), sequences = call.k_cache.shape[:2], len(call.block_table)
    room = scratch.served_room(call)
    if call.indices.numel() == 0:
        return do_nothing
    if 0 in (blocks, room, sequences):
        return _choose_no_keys
    grid(tokens, sequences, call.top_k)
    gpu, aligned = gpu_of(device), are_aligned([call.q, keys])
    usual, invariant = aligned and sizes.usual, modes.batch_invariant
    tiles = config.score_tiles(tokens, usual=usual, invariant=invariant)
    queries = min(tiles.columns // sizes.HEAD_COLUMNS, config.MAX_QUERIES)
    shortlist, warps, registers = config.select_tiles(call.top_k)

    pitch = cdiv(room, tiles.keys) * tiles.keys
    widths = (pitch, 2, pitch // MARKS_IN_WORD.value, shortlist)  # of the four scratch tensors
    batch = scratch.rows_at_once(tokens, queries, row_bytes=4 * sum(widths))
    parts = config.key_parts(tiles, cdiv(batch, queries), room, gpu)
    score_layout = (
        *(parts, tokens, sequences, tokens // sequences, room, blocks, pitch),
        *(*call.q.stride(), *_strides(call.q_scale, 2), *call.head_weights.stride()),
        *(*keys.stride(), *scales.stride()[:2], *call.block_table.stride()),
        *(*call.seq_lens.stride(), *_strides(call.cu_seqlens_q, 1)),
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
    select_layout = (call.top_k, pitch, *call.indices.stride(), *call.block_table.stride(), page)

    def launch(call: TopK) -> None:
        radix_keys, owners, *lists = (call.indices.new_empty((batch, width)) for width in widths)
        inputs = (
            call.q,
            call.q_scale,
            call.head_weights,
            *pages.split(call.k_cache, call.k_scale_cache),
        )
        table = call.block_table if call.return_slots else None
        paging = (call.block_table, call.seq_lens, call.cu_seqlens_q)
        for first in range(0, tokens, batch):
            rows = min(batch, tokens - first)
            score, select = score_keys[(cdiv(rows, queries) * parts,)], select_keys[(rows,)]
            score(*inputs, *paging, radix_keys, owners, first, rows, *score_layout, **score_options)
            data = (radix_keys, owners, *lists, call.indices, table, first)
            select(*data, *select_layout, shortlist, num_warps=warps, maxnreg=registers)

    return on_device(device, launch)


def _strides(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    return (0,) * axes if tensor is None else tensor.stride()[:axes]


def _choose_no_keys(call: TopK) -> None:
    call.indices.fill_(-1)
