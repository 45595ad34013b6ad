"""The top-k's first kernel: scores of a batch of query rows, on the tensor cores.

A program keeps QUERIES consecutive rows in shared memory, and streams one part of their sequence's
keys past them. Keys are the rows of each MMA and heads its columns, so most of a sum over heads
stays inside a thread. A tile of rows that spans several sequences takes them in turn.

Scores are stored as radix keys: int32 values in the contract's order, with NO_KEY below them all.
What lies past a query's own position is left for the selection to ignore.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import aligned, dot, kernel, tile
from tilewright.ops.indexer.triton.rows import load_columns

NO_KEY = tl.constexpr(-(2**31))
_SEQUENCES_AT_ONCE = tl.constexpr(256)

# A whole number n up to 2^24, read as fp32 bits, is exactly n * 2^-149, which spares converting
# int8 products. Weights times 2^95 stay finite, and keep every term and sum clear of underflow.
_WEIGHT_GAIN = tl.constexpr(2.0**95)
_SCORE_GAIN = tl.constexpr(2.0 ** (149 - 95))


@kernel
def score_keys(
    q,
    q_scale,
    head_weights,
    k_cache,
    k_scales,
    table,
    lengths,
    bounds,
    radix_keys,
    owners,
    first_row: tl.int32,
    rows: tl.int32,
    parts: tl.int32,
    tokens: tl.int32,
    sequences: tl.int32,
    new_tokens: tl.int32,
    room: tl.int32,
    blocks: tl.int64,
    radix_keys_row: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    q_scale_token: tl.int64,
    q_scale_head: tl.int64,
    head_weights_token: tl.int64,
    head_weights_head: tl.int64,
    k_cache_block: tl.int64,
    k_cache_row: tl.int64,
    k_cache_column: tl.int64,
    k_scales_block: tl.int64,
    k_scales_row: tl.int64,
    table_sequence: tl.int64,
    table_page: tl.int64,
    lengths_sequence: tl.int64,
    bounds_sequence: tl.int64,
    HEADS: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    MIN_STEPS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """For `rows` queries from `first_row` on, fill `radix_keys`, and `owners` with each one's count
    of visible keys and its sequence. Without `bounds`, each sequence has `new_tokens` rows.
    """
    query_tiles = tl.cdiv(rows, QUERIES)
    first, part = tl.program_id(0) % query_tiles * QUERIES, tl.program_id(0) // query_tiles
    row = first + tl.arange(0, QUERIES)
    paging = (lengths, lengths_sequence, bounds, bounds_sequence, new_tokens)
    owner, seen = _find_owners(first_row + row, tokens, sequences, room, *paging)
    owner = tl.where(row < rows, owner, -1)
    tl.store(owners + 2 * row, seen, (row < rows) & (part == 0))
    tl.store(owners + 2 * row + 1, owner, (row < rows) & (part == 0))

    column, ks = tl.arange(0, QUERIES * HEAD_COLUMNS), tl.arange(0, WIDTH)
    token = (first_row + first + column // HEAD_COLUMNS).to(tl.int64)
    head = (column % HEAD_COLUMNS).to(tl.int64)
    real = (token < tokens) & (head < HEADS)
    codes = tile(q + token * q_token + head * q_head, ks, q_column, ALIGNED)
    weight = tl.load(
        head_weights + token * head_weights_token + head * head_weights_head, real, 0.0
    )
    if q_scale is not None:
        scale = tl.load(q_scale + token * q_scale_token + head * q_scale_head, real, 0.0)
        weight = weight.to(tl.float32) * scale.to(tl.float32) * _WEIGHT_GAIN
    queries = tl.load(codes, real[:, None] & (ks < HEAD_DIM)[None, :], 0.0)
    radix_key_rows = aligned(radix_keys + row * radix_keys_row, True)

    sequence = tl.max(owner)
    while sequence >= 0:
        own = owner == sequence
        length = tl.max(tl.where(own, seen, 0))
        steps = tl.cdiv(length, KEYS)
        share = tl.maximum(tl.cdiv(steps, parts), MIN_STEPS)
        pages = table + sequence.to(tl.int64) * table_sequence
        # From 0: with a start that is computed in the outer loop, Triton 3.7 loses track of the
        # alignment of all that depends on the step, and neither widens nor pipelines its loads.
        for done in range(tl.minimum(share, steps - part * share)):
            step = part * share + done
            block, offset, present = _locate(pages, table_page, step, length, blocks, PAGE, KEYS)
            key_rows = k_cache + block * k_cache_block + offset * k_cache_row
            keys = load_columns(key_rows, ks, k_cache_column, HEAD_DIM, ALIGNED)
            key_scale = tl.load(k_scales + block * k_scales_block + offset * k_scales_row)

            if q_scale is not None:
                acc = tl.dot(keys, queries.T, out_dtype=tl.int32)
                rectified = tl.maximum(acc, 0).to(tl.float32, bitcast=True)
                key_scale = key_scale.to(tl.float32) * _SCORE_GAIN
            else:
                acc = dot(keys, queries.T, tl.zeros([KEYS, QUERIES * HEAD_COLUMNS], tl.float32))
                rectified = tl.maximum(acc, 0.0, tl.PropagateNan.ALL)
            terms = rectified * weight[None, :]
            sums = tl.sum(terms.reshape(KEYS, QUERIES, HEAD_COLUMNS), 2)
            scores = sums * key_scale[:, None]

            position = step * KEYS + tl.arange(0, KEYS)
            ranked = tl.where(present, _radix_key(scores), NO_KEY)
            tl.store(radix_key_rows[None, :] + position[:, None], ranked, own[None, :])
        sequence = tl.max(tl.where(owner < sequence, owner, -1))


@triton.jit
def _find_owners(
    token, tokens, sequences, room, lengths, lengths_stride, bounds, bounds_stride, new_tokens
):
    """Each token's sequence and the number of keys that it sees, or -1 and 0.

    It scans all sequences, since a search by halving would trust `bounds` to rise.
    """
    token = token[:, None]
    found = tl.full([token.shape[0], _SEQUENCES_AT_ONCE], -(2**32), tl.int64)
    for start in range(0, sequences, _SEQUENCES_AT_ONCE):
        sequence = (start + tl.arange(0, _SEQUENCES_AT_ONCE)).to(tl.int64)[None, :]
        exists = sequence < sequences
        if bounds is None:
            begin, end = sequence * new_tokens, (sequence + 1) * new_tokens
        else:
            begin = tl.load(bounds + sequence * bounds_stride, exists, 0).to(tl.int64)
            end = tl.load(bounds + (sequence + 1) * bounds_stride, exists, 0).to(tl.int64)
        length = tl.load(lengths + sequence * lengths_stride, exists, 0).to(tl.int64)
        valid = (begin >= 0) & (end <= tokens) & (length > 0) & (length <= room)
        seen = length - (end - 1 - token)
        owns = valid & (begin <= token) & (token < end) & (seen > 0)
        found = tl.where(owns, (sequence << 32) + seen, found)
    last = tl.max(found, 1)
    return (last >> 32).to(tl.int32), last.to(tl.int32)


@triton.jit
def _locate(pages, page_stride, step, length, blocks, PAGE: tl.constexpr, KEYS: tl.constexpr):
    """The block and row of a step's keys, and which are in the cache. The others read block 0."""
    if PAGE % KEYS == 0:
        block = tl.load(pages + tl.cast(step // (PAGE // KEYS), tl.int64) * page_stride)
        offset = step % (PAGE // KEYS) * KEYS + tl.arange(0, KEYS)
        present = (block >= 0) & (block < blocks)
        block = tl.where(present, block, 0)
    else:
        position = step * KEYS + tl.arange(0, KEYS)
        block = tl.load(
            pages + (position // PAGE).to(tl.int64) * page_stride, position < length, -1
        )
        offset = position % PAGE
        in_cache = (block >= 0) & (block < blocks)
        block, present = tl.where(in_cache, block, 0), in_cache[:, None]
    return block.to(tl.int64), offset.to(tl.int64), present


@triton.jit
def _radix_key(scores):
    """NaN counts as minus infinity, and -0 as 0."""
    bits = tl.where(scores == scores, scores, float("-inf")).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, NO_KEY - bits, bits)
