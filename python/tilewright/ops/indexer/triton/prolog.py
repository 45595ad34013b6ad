"""The prolog's two kernels.

`project_hidden` makes one pass over x for both the key and the head weights. A program takes a tile
of tokens over one part of K, and stores its fp32 accumulators as they are.

`encode_heads` has two kinds of program. The first multiplies a tile of tokens by one head of
`w_qb`, and encodes the product in its registers. The second adds the parts in a fixed order,
and finishes the keys and head weights of a few tokens. Only that kind needs `project_hidden`, so
with OVERLAP the two kernels run side by side, and only it waits. In the fp8 format, whose head
weights include the queries' scales, the first kind waits at its end, and makes them instead.

Packed weights are K-major, and are padded with zeros: heads to WIDTH values, the head
weights to HEAD_COLUMNS, and K to a PITCH.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewright._runtime.triton_support import aligned, dot, kernel, tile, widen
from tilewright.ops.indexer.calls import BLOCK
from tilewright.ops.indexer.triton.encode import mix, rotate, to_bf16, to_fp8, to_int8
from tilewright.ops.indexer.triton.rows import load_columns, token_tile

_BLOCK = tl.constexpr(BLOCK)


@kernel
def project_hidden(
    x,
    weights,
    partials,
    tokens: tl.int32,
    parts: tl.int32,
    x_token: tl.int64,
    x_column: tl.int64,
    HIDDEN: tl.constexpr,
    PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Fill `partials` [T, parts, WIDTH + HEAD_COLUMNS]."""
    if OVERLAP:
        gdc_launch_dependents()
    part = tl.program_id(0) % parts
    token, present = token_tile(tl.program_id(0) // parts, tokens, TOKENS)
    column, head = tl.arange(0, WIDTH), WIDTH + tl.arange(0, HEAD_COLUMNS)
    x_rows = x + token * x_token
    key_rows = weights + column.to(tl.int64) * PITCH
    head_rows = weights + head.to(tl.int64) * PITCH

    STEPS: tl.constexpr = (HIDDEN + BLOCK_K - 1) // BLOCK_K
    keys = tl.zeros([TOKENS, WIDTH], tl.float32)
    head_weights = tl.zeros([TOKENS, HEAD_COLUMNS], tl.float32)
    for step in range(part * STEPS // parts, (part + 1) * STEPS // parts):
        ks = step * BLOCK_K + tl.arange(0, BLOCK_K)
        inputs = load_columns(x_rows, ks, x_column, HIDDEN, ALIGNED)
        of_heads = tl.load(tile(head_rows, ks, 1, True))
        of_keys = tl.load(tile(key_rows, ks, 1, True))
        # Tensor cores truncate their accumulator, which shows in a head weight that nearly
        # cancels. Each step is added outside them, by an fma because `+` would be folded back in.
        term = dot(inputs, of_heads.T, tl.zeros_like(head_weights))
        head_weights = tl.fma(term, tl.full(term.shape, 1.0, tl.float32), head_weights)
        keys = dot(inputs, of_keys.T, keys)

    rows = partials + (token * parts + part) * (WIDTH + HEAD_COLUMNS)
    tl.store(tile(rows, column, 1, True), keys, present[:, None])
    tl.store(tile(rows, head, 1, True), head_weights, present[:, None])


@kernel
def encode_heads(
    q_norm,
    q_norm_scale,
    cos,
    sin,
    positions,
    slots,
    k_cache,
    k_scales,
    q,
    q_scale,
    head_weights,
    weights,
    weight_scales,
    layer_norm,
    hadamards,
    partials,
    eps: tl.float32,
    head_weight_factor: tl.float32,
    tokens: tl.int32,
    parts: tl.int32,
    cache_slots: tl.int64,
    page: tl.int64,
    table_rows: tl.int64,
    q_norm_token: tl.int64,
    q_norm_column: tl.int64,
    q_norm_scale_token: tl.int64,
    q_norm_scale_block: tl.int64,
    cos_token: tl.int64,
    cos_column: tl.int64,
    sin_token: tl.int64,
    sin_column: tl.int64,
    positions_token: tl.int64,
    slots_token: tl.int64,
    k_cache_block: tl.int64,
    k_cache_row: tl.int64,
    k_cache_column: tl.int64,
    k_scales_block: tl.int64,
    k_scales_row: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    q_scale_token: tl.int64,
    q_scale_head: tl.int64,
    head_weights_token: tl.int64,
    head_weights_head: tl.int64,
    RANK: tl.constexpr,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_COLUMNS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROPE: tl.constexpr,
    NEOX: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
    MIX_QUERIES: tl.constexpr,
    MIX_KEYS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    KEY_TOKENS: tl.constexpr,
    PARTS_AT_ONCE: tl.constexpr,
    ALIGNED: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Write all that the prolog writes. The heads of a tile of tokens are grid neighbours."""
    FP8: tl.constexpr = positions is not None
    ROW: tl.constexpr = WIDTH + HEAD_COLUMNS
    rope = (cos, sin, positions, table_rows)
    rope_strides = (cos_token, cos_column, sin_token, sin_column, positions_token)
    program, query_programs = tl.program_id(0), tl.cdiv(tokens, TOKENS) * HEADS
    if program < query_programs:
        head = (program % max(HEADS, 1)).to(tl.int64)
        token, present = token_tile(program // max(HEADS, 1), tokens, TOKENS)
        column = tl.arange(0, WIDTH)
        rows = (q_norm + token * q_norm_token, weights + (head * WIDTH + column) * PITCH)
        if q_norm_scale is None:
            queries = _multiply(rows, q_norm_column, RANK, BLOCK_K, ALIGNED)
        elif FP8:
            block = (head * HEAD_DIM + tl.minimum(column, HEAD_DIM - 1)) // _BLOCK
            if HEAD_DIM == _BLOCK:
                block = tl.full([1], 0, tl.int64) + head
            of_columns = weight_scales + block * tl.cdiv(RANK, _BLOCK)
            scales = (q_norm_scale + token * q_norm_scale_token, q_norm_scale_block, of_columns)
            queries = _multiply_blocks(rows, q_norm_column, scales, RANK * (HEAD_DIM > 0), ALIGNED)
        else:
            token_scale = tl.load(q_norm_scale + token * q_norm_scale_token)
            product = _multiply(rows, q_norm_column, RANK, BLOCK_K, ALIGNED)
            column_scale = tl.load(aligned(weight_scales + head * WIDTH, True) + column)
            queries = product.to(tl.float32) * token_scale[:, None] * column_scale[None, :]

        queries = to_bf16(_zero_padding(queries, HEAD_DIM))
        queries = rotate(queries, _angles(token, rope, rope_strides), ROPE, NEOX, FP8, ALIGNED)
        if MIX_QUERIES:
            queries = mix(queries, hadamards)
        codes, scale = to_fp8(queries, POWER_OF_TWO) if FP8 else to_int8(queries)
        _store_codes(
            codes, q + token * q_token + head * q_head, present, q_column, HEAD_DIM, ALIGNED
        )
        if FP8:
            if OVERLAP:
                gdc_wait()
            total = _add_terms(partials + token * parts * ROW + WIDTH + head, parts, ROW)
            scale *= widen(to_bf16(total)) * head_weight_factor
        tl.store(q_scale + token * q_scale_token + head * q_scale_head, scale, present)
    else:
        # Both branches must give a name the same shape, so these have names of their own.
        own, exists = token_tile(program - query_programs, tokens, KEY_TOKENS)
        slot = tl.load(slots + own * slots_token).to(tl.int64)
        live = exists & (slot >= 0) & (slot < cache_slots)
        own_angles = _angles(own, rope, rope_strides)
        if OVERLAP:
            gdc_wait()
        keys, sums = _add_parts(partials, own, parts, WIDTH, HEAD_COLUMNS, PARTS_AT_ONCE)
        if FP8:
            keys = _normalise(widen(to_bf16(keys)), layer_norm, eps, HEAD_DIM)
            live &= own_angles[4]
        else:
            heads = tl.arange(0, HEAD_COLUMNS)
            scaled = widen(to_bf16(sums)) * head_weight_factor
            outputs = tile(head_weights + own * head_weights_token, heads, head_weights_head, False)
            tl.store(outputs, scaled.to(tl.float16), exists[:, None] & (heads < HEADS)[None, :])
            keys = to_bf16(_normalise(keys, layer_norm, eps, HEAD_DIM))

        keys = rotate(keys, own_angles, ROPE, NEOX, FP8, ALIGNED)
        if MIX_KEYS:
            keys = mix(keys, hadamards + WIDTH * WIDTH)
        key_codes, key_scale = to_fp8(keys, POWER_OF_TWO) if FP8 else to_int8(keys)
        own_page, row = slot // page, slot % page
        key_rows = k_cache + own_page * k_cache_block + row * k_cache_row
        _store_codes(key_codes, key_rows, live, k_cache_column, HEAD_DIM, ALIGNED)
        tl.store(k_scales + own_page * k_scales_block + row * k_scales_row, key_scale, live)


@triton.jit
def _angles(token, rope, strides):
    """As `rotate` takes them."""
    cos, sin, positions, table_rows = rope
    cos_row, cos_column, sin_row, sin_column, positions_token = strides
    row = token
    if positions is not None:
        row = tl.load(positions + token * positions_token).to(tl.int64)
    inside = (row >= 0) & (row < table_rows)
    return cos + row * cos_row, sin + row * sin_row, cos_column, sin_column, inside


@triton.jit
def _load_operands(rows, ks, input_column, RANK: tl.constexpr, ALIGNED: tl.constexpr):
    """`rows` are those of the inputs, and those of the packed weights."""
    inputs = load_columns(rows[0], ks, input_column, RANK, ALIGNED)
    return inputs, tl.load(tile(rows[1], ks, 1, True)).T


@triton.jit
def _multiply(rows, input_column, RANK: tl.constexpr, BLOCK_K: tl.constexpr, ALIGNED: tl.constexpr):
    """int8 into int32, or bf16 into fp32."""
    INT8: tl.constexpr = rows[0].dtype.element_ty == tl.int8
    acc = tl.zeros([rows[0].shape[0], rows[1].shape[0]], tl.int32 if INT8 else tl.float32)
    for start in range(0, RANK, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        inputs, weights = _load_operands(rows, ks, input_column, RANK, ALIGNED)
        acc = (
            tl.dot(inputs, weights, acc, out_dtype=tl.int32) if INT8 else dot(inputs, weights, acc)
        )
    return acc


@triton.jit
def _multiply_blocks(rows, input_column, scales, RANK: tl.constexpr, ALIGNED: tl.constexpr):
    """e4m3, each block of K scaled and added in fp32."""
    of_tokens, block_stride, of_columns = scales
    acc = tl.zeros([rows[0].shape[0], rows[1].shape[0]], tl.float32)
    for block in range(tl.cdiv(RANK, _BLOCK)):
        ks = block * _BLOCK + tl.arange(0, _BLOCK)
        inputs, weights = _load_operands(rows, ks, input_column, RANK, ALIGNED)
        factors = tl.load(of_tokens + block * block_stride)[:, None] * tl.load(of_columns + block)
        part = dot(inputs, weights, tl.zeros_like(acc))
        acc = tl.fma(part, tl.broadcast_to(factors, acc.shape), acc)
    return acc


@triton.jit
def _add_terms(first_terms, parts, ROW: tl.constexpr):
    """One column of the tokens' sums, over all of K."""
    AT_ONCE: tl.constexpr = 64 if first_terms.shape[0] <= 16 else 8
    total = tl.zeros([first_terms.shape[0], AT_ONCE], tl.float32)
    for first in range(0, parts, AT_ONCE):
        part = (first + tl.arange(0, AT_ONCE))[None, :]
        total += tl.load(first_terms[:, None] + part * ROW, part < parts, 0.0)
    return tl.sum(total, 1)


@triton.jit
def _add_parts(
    partials, token, parts, WIDTH: tl.constexpr, HEAD_COLUMNS: tl.constexpr, AT_ONCE: tl.constexpr
):
    """The tokens' keys and head weights, summed over all of K."""
    TOKENS: tl.constexpr = token.shape[0]
    ROW: tl.constexpr = WIDTH + HEAD_COLUMNS
    starts = aligned(partials + token * parts * ROW, True)[:, None, None]
    column, head = tl.arange(0, WIDTH), WIDTH + tl.arange(0, HEAD_COLUMNS)
    keys = tl.zeros([TOKENS, AT_ONCE, WIDTH], tl.float32)
    head_weights = tl.zeros([TOKENS, AT_ONCE, HEAD_COLUMNS], tl.float32)
    for first in range(0, parts, AT_ONCE):
        part = (first + tl.arange(0, AT_ONCE))[None, :, None]
        keys += tl.load(starts + part * ROW + column[None, None, :], part < parts, 0.0)
        head_weights += tl.load(starts + part * ROW + head[None, None, :], part < parts, 0.0)
    return tl.sum(keys, 1), tl.sum(head_weights, 1)


@triton.jit
def _normalise(keys, layer_norm, eps, HEAD_DIM: tl.constexpr):
    """LayerNorm. `layer_norm` holds a row of gamma, then one of beta."""
    column = tl.arange(0, keys.shape[1])
    gamma, beta = tl.load(layer_norm + column), tl.load(layer_norm + keys.shape[1] + column)
    count = tl.full([keys.shape[0]], HEAD_DIM, tl.float32)
    centred = _zero_padding(keys - tl.div_rn(tl.sum(keys, 1), count)[:, None], HEAD_DIM)
    deviation = tl.sqrt_rn(tl.div_rn(tl.sum(centred * centred, 1), count) + eps)
    normal = tl.div_rn(centred, tl.broadcast_to(deviation[:, None], keys.shape))
    return _zero_padding(normal * gamma[None, :] + beta[None, :], HEAD_DIM)


@triton.jit
def _zero_padding(heads, HEAD_DIM: tl.constexpr):
    if heads.shape[1] > HEAD_DIM:
        heads = tl.where((tl.arange(0, heads.shape[1]) < HEAD_DIM)[None, :], heads, 0.0)
    return heads


@triton.jit
def _store_codes(codes, rows, wanted, column_stride, HEAD_DIM: tl.constexpr, ALIGNED: tl.constexpr):
    column = tl.arange(0, codes.shape[1])
    written = wanted[:, None] & (column < HEAD_DIM)[None, :]
    tl.store(tile(rows, column, column_stride, ALIGNED), codes, written)
