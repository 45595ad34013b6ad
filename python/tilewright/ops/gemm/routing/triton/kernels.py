"""The Triton kernels of the routing ops."""

import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, tile, widen


@kernel
def place_pairs(
    topk_ids,
    offsets,
    gather,
    places,
    expert_map,
    pairs: tl.int32,
    top_k: tl.int32,
    experts: tl.int32,
    mapped_experts: tl.int64,
    ids_token: tl.int64,
    ids_choice: tl.int64,
    offsets_step: tl.int64,
    gather_step: tl.int64,
    places_token: tl.int64,
    places_choice: tl.int64,
    map_step: tl.int64,
    PAIRS: tl.constexpr,
):
    """A program for each expert, and one for padding. It first counts the pairs ahead of it."""
    own = tl.program_id(0).to(tl.int64)
    place = 0
    for is_placing in tl.static_range(2):
        for start in range(0, pairs, PAIRS):
            pair = start + tl.arange(0, PAIRS)
            token, choice = (pair // top_k).to(tl.int64), (pair % top_k).to(tl.int64)
            ids = tl.load(topk_ids + token * ids_token + choice * ids_choice, pair < pairs, -1)
            if expert_map is not None:
                is_mapped = (ids >= 0) & (ids < mapped_experts)
                ids = tl.load(expert_map + ids.to(tl.int64) * map_step, is_mapped, -1)
            ids = tl.where((ids >= 0) & (ids < experts), ids, experts)
            if is_placing:
                is_own = (ids == own) & (pair < pairs)
                rows = (place + tl.cumsum(is_own.to(tl.int32)) - 1).to(tl.int64)
                tl.store(gather + rows * gather_step, tl.where(own < experts, token, -1), is_own)
                targets = places + token * places_token + choice * places_choice
                tl.store(targets, tl.where(own < experts, rows, -1), is_own)
                place += tl.sum(is_own.to(tl.int32))
            else:
                place += tl.sum((ids < own).to(tl.int32))
        if not is_placing:
            tl.store(offsets + own * offsets_step, place)


@kernel
def add_parts(
    parts,
    places,
    out,
    weights,
    tokens: tl.int32,
    top_k: tl.int32,
    rows: tl.int64,
    width: tl.int32,
    parts_row: tl.int64,
    parts_column: tl.int64,
    places_token: tl.int64,
    places_choice: tl.int64,
    out_token: tl.int64,
    out_column: tl.int64,
    weights_token: tl.int64,
    weights_choice: tl.int64,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    if ALIGNED:
        width = multiple_of(width, 8)
    across = tl.cdiv(width, COLUMNS)
    token = (tl.program_id(0) // across * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros([TOKENS, COLUMNS], tl.float32)
    for index in range(top_k):
        choice = tl.cast(index, tl.int64)
        row = tl.load(places + token * places_token + choice * places_choice, token < tokens, -1)
        is_live = (row >= 0) & (row < rows)
        sources = tile(parts + row.to(tl.int64) * parts_row, columns, parts_column, ALIGNED)
        part = widen(tl.load(sources, is_live[:, None] & (columns < width)[None, :], 0.0))
        if weights is not None:
            factors = weights + token * weights_token + choice * weights_choice
            part *= tl.load(factors, is_live, 0.0)[:, None]
        sums += part
    inside = (token < tokens)[:, None] & (columns < width)[None, :]
    targets = tile(out + token * out_token, columns, out_column, ALIGNED)
    tl.store(targets, round_to(sums, out.dtype.element_ty), inside)
