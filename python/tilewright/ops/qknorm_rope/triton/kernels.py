"""The Triton kernel of QK-norm + RoPE, with or without the cache write.

A program is one warp. It takes HEADS heads of one token, all from q or all from k, so a head's sum
needs no barrier and no other warp can overwrite what it has yet to read. A program of k also stores
those heads, and the same heads of v. Nothing depends on the token count but the size of the grid.

A head is held as PAIRS pairs. The first `frequencies` of them are those that RoPE turns, and the
rest of the head is paired up to fill the others, so one variant serves every rotated width.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import fp8_code, kernel, multiple_of, round_to, widen


@kernel
def norm_rotate_store(
    q,
    k,
    q_weight,
    k_weight,
    table,
    positions,
    eps: tl.float32,
    weight_offset: tl.float32,
    v,
    k_cache,
    v_cache,
    slots,
    k_scale: tl.float32,
    k_scale_tensor,
    v_scale: tl.float32,
    v_scale_tensor,
    q_heads: tl.int32,
    k_heads: tl.int32,
    head_dim: tl.int32,
    frequencies: tl.int32,
    round_norm: tl.int32,
    q_token: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    k_column: tl.int64,
    q_weight_column: tl.int64,
    k_weight_column: tl.int64,
    table_length: tl.int64,
    table_row: tl.int64,
    table_column: tl.int64,
    positions_token: tl.int64,
    time_start: tl.int64,
    height_start: tl.int64,
    width_start: tl.int64,
    height_count: tl.int32,
    width_count: tl.int32,
    interleaved: tl.int32,
    v_token: tl.int64,
    v_head: tl.int64,
    v_column: tl.int64,
    blocks: tl.int64,
    block_size: tl.int64,
    k_cache_block: tl.int64,
    k_cache_token: tl.int64,
    k_cache_head: tl.int64,
    k_cache_column: tl.int64,
    v_cache_block: tl.int64,
    v_cache_token: tl.int64,
    v_cache_head: tl.int64,
    v_cache_column: tl.int64,
    slots_token: tl.int64,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    NEOX: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """`x_axis` is the stride of x along that axis. With no cache write, `slots` is None.

    ALIGNED promises unit column strides and heads that start on 16 bytes in q, k, v and the caches,
    a head size that is a multiple of 16 and, if NEOX, frequencies that are a multiple of 8.
    """
    q_programs = tl.cdiv(q_heads, HEADS)
    programs = q_programs + tl.cdiv(k_heads, HEADS)
    token = (tl.program_id(0) // programs).to(tl.int64)
    program = tl.program_id(0) % programs

    positions += token * positions_token
    time = tl.load(positions + time_start).to(tl.int64)
    height = tl.load(positions + height_start).to(tl.int64)
    width = tl.load(positions + width_start).to(tl.int64)
    lowest = tl.minimum(time, tl.minimum(height, width))
    highest = tl.maximum(time, tl.maximum(height, width))
    if (lowest < 0) | (highest >= table_length):
        return

    pair = tl.arange(0, PAIRS)
    turns = pair < frequencies
    row = _driving_row(pair, frequencies, height_count, width_count, interleaved)
    table += tl.where(row == 0, time, tl.where(row == 1, height, width)) * table_row
    cos = widen(tl.load(table + pair.to(tl.int64) * table_column, turns))
    sin = widen(tl.load(table + (frequencies + pair).to(tl.int64) * table_column, turns))
    columns, in_head = _columns(head_dim, frequencies, PAIRS, NEOX, ALIGNED)
    norm, rope = (columns, in_head, head_dim, eps, weight_offset, round_norm), (cos, sin, turns)

    if program < q_programs:
        heads = (program * HEADS + tl.arange(0, HEADS)).to(tl.int64)
        mask = (heads < q_heads)[:, None] & in_head[None, :]
        x = _tile(q + token * q_token + heads * q_head, columns, q_column, ALIGNED)
        heads_of_q = _normalise(tl.load(x, mask, 0.0), q_weight, q_weight_column, norm)
        tl.store(x, _rotate(heads_of_q, rope, q.dtype.element_ty, NEOX), mask)
    else:
        heads = ((program - q_programs) * HEADS + tl.arange(0, HEADS)).to(tl.int64)
        mask = (heads < k_heads)[:, None] & in_head[None, :]
        x = _tile(k + token * k_token + heads * k_head, columns, k_column, ALIGNED)
        heads_of_k = _normalise(tl.load(x, mask, 0.0), k_weight, k_weight_column, norm)
        keys = _rotate(heads_of_k, rope, k.dtype.element_ty, NEOX)
        tl.store(x, keys, mask)
        if slots is not None:
            slot = tl.load(slots + token * slots_token).to(tl.int64)
            if (slot >= 0) & (slot < blocks * block_size):
                block, entry = slot // block_size, slot % block_size
                k_rows = k_cache + block * k_cache_block + entry * k_cache_token
                v_rows = v_cache + block * v_cache_block + entry * v_cache_token
                source = _tile(v + token * v_token + heads * v_head, columns, v_column, ALIGNED)
                k_out = _tile(k_rows + heads * k_cache_head, columns, k_cache_column, ALIGNED)
                v_out = _tile(v_rows + heads * v_cache_head, columns, v_cache_column, ALIGNED)
                _write(k_out, keys, mask, k_scale, k_scale_tensor)
                _write(v_out, tl.load(source, mask), mask, v_scale, v_scale_tensor)


@triton.jit
def _driving_row(pair, frequencies, height_count, width_count, interleaved):
    """Which of the three rows of positions drives each frequency."""
    width_first = frequencies - width_count
    in_runs = tl.where(pair >= width_first, 2, tl.where(pair >= width_first - height_count, 1, 0))
    turn = pair % 3
    in_turns = tl.where(pair // 3 < tl.where(turn == 1, height_count, width_count), turn, 0)
    return tl.where(interleaved != 0, in_turns, in_runs)


@triton.jit
def _columns(head_dim, frequencies, PAIRS: tl.constexpr, NEOX: tl.constexpr, ALIGNED: tl.constexpr):
    """The column of the head at each place of a tile, and whether there is one.

    If NEOX, the first members of all pairs come before the second members.
    """
    place = tl.arange(0, 2 * PAIRS)
    pairs = multiple_of(head_dim // 2, 8 if ALIGNED else 1)
    if NEOX:
        frequencies = multiple_of(frequencies, 8 if ALIGNED else 1)
        pair, member = place % PAIRS, place // PAIRS
        turned = pair + member * frequencies
        unturned = pair + tl.where(member == 0, frequencies, pairs)
        columns, in_head = tl.where(pair < frequencies, turned, unturned), pair < pairs
    else:
        columns, in_head = place, place < 2 * pairs
    return columns.to(tl.int64), in_head


@triton.jit
def _tile(heads, columns, column_stride, ALIGNED: tl.constexpr):
    """Pointers [HEADS, 2 * PAIRS] from pointers to the start of each head."""
    if ALIGNED:
        # Runs of 8 values whatever their type, so that all tiles are dealt to threads alike.
        RUN_BYTES: tl.constexpr = heads.dtype.element_ty.primitive_bitwidth
        pointers = tl.multiple_of(heads[:, None] + columns[None, :], [1, RUN_BYTES])
        pointers = tl.max_contiguous(pointers, [1, 8])
    else:
        pointers = heads[:, None] + columns[None, :] * column_stride
    return pointers


@triton.jit
def _normalise(x, weight, weight_column, norm):
    columns, in_head, head_dim, eps, weight_offset, round_norm = norm
    wide = widen(x)
    if weight is not None:
        weights = widen(tl.load(weight + columns * weight_column, in_head, 0.0))
        inverse_rms = tl.rsqrt(tl.sum(wide * wide, axis=1) / head_dim + eps)
        wide = wide * inverse_rms[:, None] * (weights + weight_offset)[None, :]
        if round_norm:
            wide = widen(round_to(wide, x.dtype))
    return wide


@triton.jit
def _rotate(wide, rope, dtype: tl.constexpr, NEOX: tl.constexpr):
    cos, sin, turns = rope
    HEADS: tl.constexpr = wide.shape[0]
    PAIRS: tl.constexpr = wide.shape[1] // 2
    if NEOX:
        first, second = wide.reshape(HEADS, 2, PAIRS).permute(0, 2, 1).split()
    else:
        first, second = wide.reshape(HEADS, PAIRS, 2).split()
    paired = tl.join(
        round_to(tl.where(turns, first * cos - second * sin, first), dtype),
        round_to(tl.where(turns, second * cos + first * sin, second), dtype),
    )
    if NEOX:
        paired = paired.permute(0, 2, 1)
    return paired.reshape(HEADS, 2 * PAIRS)


@triton.jit
def _write(cache, values, mask, scale, scale_tensor):
    """Store `values` in a cache's dtype. An fp8 cache comes as bytes."""
    dtype: tl.constexpr = cache.dtype.element_ty
    if dtype == tl.uint8:
        if scale_tensor is not None:
            scale = tl.load(scale_tensor)
        values = fp8_code(tl.div_rn(widen(values), scale), tl.float8e4nv)
    elif dtype != values.dtype:
        values = round_to(widen(values), dtype)
    tl.store(cache, values, mask)
