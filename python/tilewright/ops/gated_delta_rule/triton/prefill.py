"""The two Triton kernels of the prefill.

`prepare_chunks` does all that needs no state, with a program for each chunk and value head.
`scan_chunks` fuses the state pass with the output, so no per-chunk state reaches memory: a program
keeps VALUES columns of one state in registers, and walks through its sequence.

Between them lie `records` [HV, B * T, 2 * K + V + 64], in the inputs' dtype, and `factors`
[HV, B * T, FACTORS], in fp32. A token's record holds its rows of w, of the keys decayed to the
chunk's end, of u and of the scores. Its factors are that of `q @ S`, and the decay of its whole
chunk. In fp16 there is one more for each row of the record: see `range.py`.

Rows of q, k, v and o are contiguous and aligned, and `key_dim` and `value_dim` are multiples of 8.
No program's arithmetic depends on where its sequence lies, so the bits are batch-invariant.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, widen
from tilewright.ops.gated_delta_rule.triton.inputs import (
    load_floats,
    load_state,
    log_decay,
    norm_factor,
    rows_at,
    state_row,
    store_state,
)
from tilewright.ops.gated_delta_rule.triton.packing import find_chunk, find_sequence
from tilewright.ops.gated_delta_rule.triton.range import (
    divided_rows,
    size_of,
    sized_output,
    sized_state_pass,
    unit_rows,
)
from tilewright.ops.gated_delta_rule.triton.routes import load_route
from tilewright.ops.gated_delta_rule.triton.stages import (
    CHUNK,
    gate_sums,
    mma,
    output,
    scaled_kkt,
    solve,
    state_pass,
    w_or_u,
)


@kernel
def prepare_chunks(
    q,
    k,
    v,
    records,
    factors,
    g: tl.int64,
    beta: tl.int64,
    a_log: tl.int64,
    dt_bias: tl.int64,
    bounds: tl.int64,
    batches: tl.int64,
    tokens: tl.int64,
    sequences: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    bounds_size: tl.int32,
    bounds_step: tl.int64,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    g_size: tl.int32,
    g_batch: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_size: tl.int32,
    beta_batch: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    a_log_size: tl.int32,
    a_log_head: tl.int64,
    dt_bias_size: tl.int32,
    dt_bias_head: tl.int64,
    normalise: tl.int32,
    sigmoid: tl.int32,
    COLUMNS: tl.constexpr,
    FACTORS: tl.constexpr,
):
    """It takes K and V in steps of COLUMNS, so that one variant serves every size."""
    dtype: tl.constexpr = q.dtype.element_ty
    slot, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    batch, first, end = find_chunk(slot, bounds, bounds_size, bounds_step, sequences, tokens)
    if first >= end:
        return
    rows, columns = tl.arange(0, CHUNK), tl.arange(0, COLUMNS)
    token = first + rows
    present = token < end

    offsets = batch * g_batch + token * g_token + head * g_head
    gates = load_floats(g, g_size, offsets, present, dtype)
    if a_log_size != 0:
        rate = load_floats(a_log, a_log_size, head * a_log_head, True, dtype)
        bias = load_floats(dt_bias, dt_bias_size, head * dt_bias_head, True, dtype)
        gates = tl.where(present, log_decay(gates, rate, bias), 0.0)
    offsets = batch * beta_batch + token * beta_token + head * beta_head
    betas = load_floats(beta, beta_size, offsets, present, dtype)
    if sigmoid != 0:
        betas = tl.where(present, tl.sigmoid(betas), 0.0)

    key_dim, value_dim = multiple_of(key_dim, 8), multiple_of(value_dim, 8)
    q = rows_at(q, batch * q_batch + head // group * q_head, token, q_token)
    k = rows_at(k, batch * k_batch + head // group * k_head, token, k_token)
    v = rows_at(v, batch * v_batch + head * v_head, token, v_token)
    record = (head * batches + batch) * tokens + token
    w = rows_at(records, head * 0, record, 2 * key_dim + value_dim + CHUNK)
    keys, u, scores = w + key_dim, w + 2 * key_dim, w + (2 * key_dim + value_dim)

    kkt, qkt = tl.full((CHUNK, CHUNK), 0, tl.float32), tl.full((CHUNK, CHUNK), 0, tl.float32)
    q_squares, k_squares = tl.full((CHUNK,), 0, tl.float32), tl.full((CHUNK,), 0, tl.float32)
    for start in range(0, key_dim, COLUMNS):
        column = (start + columns)[None, :]
        inside = present[:, None] & (column < key_dim)
        q_tile, k_tile = tl.load(q + column, inside, 0.0), tl.load(k + column, inside, 0.0)
        kkt, qkt = mma(k_tile, tl.trans(k_tile), kkt), mma(q_tile, tl.trans(k_tile), qkt)
        q_wide, k_wide = widen(q_tile), widen(k_tile)
        q_squares += tl.sum(q_wide * q_wide, 1)
        k_squares += tl.sum(k_wide * k_wide, 1)
    q_norm, k_norm = norm_factor(q_squares, normalise), norm_factor(k_squares, normalise)

    since_start, between, to_end, whole = gate_sums(gates)
    factors += FACTORS * record
    tl.store(factors, q_norm * since_start, present)
    tl.store(factors + 1, whole, present)
    if dtype == tl.float16:
        k_sizes = size_of(tl.sqrt(k_squares))
        scores_tile, score_sizes = unit_rows(between * qkt * (1 / k_sizes)[None, :])
    else:
        scores_tile = between * (qkt * (q_norm[:, None] * k_norm[None, :]))
    tl.store(scores + rows[None, :], round_to(scores_tile, dtype), present[:, None])
    kkt *= k_norm[:, None] * k_norm[None, :]
    inverse = solve(scaled_kkt(kkt, betas, between), dtype == tl.float32)

    weights = inverse * (betas * since_start * k_norm)[None, :]
    if dtype == tl.float16:
        weights, w_sizes = unit_rows(weights * k_sizes[None, :])
    for start in range(0, key_dim, COLUMNS):
        column = (start + columns)[None, :]
        inside = present[:, None] & (column < key_dim)
        k_tile = tl.load(k + column, inside, 0.0)
        if dtype == tl.float16:
            k_tile = divided_rows(k_tile, k_sizes)
        tl.store(w + column, round_to(w_or_u(weights, k_tile), dtype), inside)
        if dtype != tl.float16:  # fp16 keeps these among its factors
            k_tile = round_to((to_end * k_norm)[:, None] * widen(k_tile), dtype)
        tl.store(keys + column, k_tile, inside)

    weights = inverse * betas[None, :]
    if dtype == tl.float16:
        v_sizes = size_of(_lengths(v, present, value_dim, COLUMNS))
        weights, u_sizes = unit_rows(weights * v_sizes[None, :])
        tl.store(factors + 2, w_sizes * (k_norm * k_sizes), present)
        tl.store(factors + 3, to_end, present)
        tl.store(factors + 4, u_sizes * (k_norm * k_sizes), present)
        tl.store(factors + 5, score_sizes * q_norm, present)
    for start in range(0, value_dim, COLUMNS):
        column = (start + columns)[None, :]
        inside = present[:, None] & (column < value_dim)
        v_tile = tl.load(v + column, inside, 0.0)
        if dtype == tl.float16:
            v_tile = divided_rows(v_tile, v_sizes)
        tl.store(u + column, round_to(w_or_u(weights, v_tile), dtype), inside)


@kernel
def scan_chunks(
    q,
    o,
    records,
    factors,
    routes,
    scale: tl.float32,
    states: tl.int64,
    final: tl.int64,
    indices: tl.int64,
    order: tl.int64,
    sequence_count: tl.int64,
    bounds: tl.int64,
    batches: tl.int64,
    tokens: tl.int64,
    sequences: tl.int64,
    heads: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    bounds_size: tl.int32,
    bounds_step: tl.int64,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    o_batch: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    state_rows: tl.int64,
    state_keys: tl.int32,
    state_values: tl.int32,
    states_size: tl.int32,
    states_row: tl.int64,
    states_head: tl.int64,
    states_key: tl.int64,
    states_value: tl.int64,
    final_size: tl.int32,
    final_row: tl.int64,
    final_head: tl.int64,
    final_key: tl.int64,
    final_value: tl.int64,
    indices_size: tl.int32,
    indices_step: tl.int64,
    null_index: tl.int32,
    planned: tl.int32,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    FACTORS: tl.constexpr,
    FP16_STATES: tl.constexpr,
):
    """`state_keys` and `state_values` are K and V before they were rounded up.

    Sequences N and N + 1, if the grid has them, are the tokens outside the bounds, as padding.

    With `routes`, a sequence is walked in two legs, of which the first ends at its checkpoint. Both
    run the same code, so a checkpoint has the bits of a prefill that ends there.
    """
    dtype: tl.constexpr = q.dtype.element_ty
    narrow: tl.constexpr = tl.float16 if FP16_STATES else tl.bfloat16
    key_dim, value_dim = multiple_of(key_dim, 8), multiple_of(value_dim, 8)
    blocks = (value_dim + (VALUES - 1)) // VALUES
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    packing = (bounds, bounds_size, bounds_step, sequences, tokens)
    sequence, served, batch, first, end, _ = find_sequence(
        tl.program_id(0) // blocks // heads, planned, order, sequence_count, *packing
    )
    row, live = sequence, sequence < served
    if live:
        row, live = state_row(sequence, indices, indices_size, indices_step, null_index, state_rows)
    legs: tl.constexpr = 1 if routes is None else 2
    resumes, offset, checkpoint = live, sequence * 0, row
    if routes is not None and live:
        resumes, offset, checkpoint = load_route(routes, sequence)

    rows, key = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    value = tl.program_id(0) % blocks * VALUES + tl.arange(0, VALUES)
    inside = (key < state_keys)[:, None] & (value < state_values)[None, :]
    state_offsets = row * states_row + head * states_head + key.to(tl.int64) * states_key
    state = tl.full((KEYS, VALUES), 0, tl.float32)
    if resumes & (states_size != 0):
        state = load_state(states, states_size, state_offsets, value, states_value, inside, narrow)

    record = (head * batches + batch) * tokens + first
    width = 2 * key_dim + value_dim + CHUNK
    q = rows_at(q, batch * q_batch + head // group * q_head, first + rows, q_token) + key[None, :]
    o = rows_at(o, batch * o_batch + head * o_head, first + rows, o_token) + value[None, :]
    q_step, o_step = multiple_of(q_token, 8).to(tl.int64), multiple_of(o_token, 8).to(tl.int64)
    records = rows_at(records, head * 0, record + rows, width)
    factors += FACTORS * record
    for leg in range(legs):
        is_last = leg == legs - 1
        stop = tl.where(is_last, tl.where(live, end - first, 0), offset)
        for start in range(tl.where(is_last, offset, 0), stop, CHUNK):
            present = start + rows < end - first
            by_key = present[:, None] & (key < key_dim)[None, :]
            by_value = present[:, None] & (value < value_dim)[None, :]
            chunk = records + tl.cast(start, tl.int64) * width
            w = tl.load(chunk + key[None, :], by_key, 0.0)
            keys = tl.load(chunk + key_dim + key[None, :], by_key, 0.0)
            u = tl.load(chunk + 2 * key_dim + value[None, :], by_value, 0.0)
            scores_at = chunk + (2 * key_dim + value_dim) + rows[None, :]
            scores = tl.load(scores_at, present[:, None], 0.0)
            queries = tl.load(q + start * q_step, by_key, 0.0)
            own = factors + FACTORS * (start + rows)
            q_factors = tl.load(own, present, 0.0)
            decay = tl.load(factors + FACTORS * start + 1)
            if dtype == tl.float16:
                w_sizes, to_end = tl.load(own + 2, present, 0.0), tl.load(own + 3, present, 0.0)
                u_sizes = tl.load(own + 4, present, 0.0)
                score_sizes = tl.load(own + 5, present, 0.0)
                state, operand, size, writes = sized_state_pass(
                    state, w, w_sizes, u, u_sizes, keys, to_end, decay
                )
                outputs = sized_output(
                    queries, size * q_factors, scores, score_sizes, operand, writes
                )
            else:
                state, operand, new_values = state_pass(state, w, u, keys, decay)
                outputs = output(queries, q_factors, scores, operand, new_values)
            tl.store(o + start * o_step, round_to(scale * outputs, o.dtype.element_ty), by_value)
        if routes is not None and live & (is_last | (offset != 0)):
            saved = tl.where(is_last, row, checkpoint) * states_row + head * states_head
            saved += key.to(tl.int64) * states_key
            store_state(states, states_size, saved, value, states_value, state, inside, narrow)
    for start in range(0, tl.where(live, 0, end - first), CHUNK):
        by_value = (start + rows < end - first)[:, None] & (value < value_dim)[None, :]
        zeros = round_to(tl.full(o.shape, 0, tl.float32), o.dtype.element_ty)
        tl.store(o + start * o_step, zeros, by_value)

    # Storing here, outside the legs, spills fewer addresses.
    if routes is None and live & (indices_size != 0):
        store_state(states, states_size, state_offsets, value, states_value, state, inside, narrow)
    if (sequence < sequences) & (final_size != 0):
        final_offsets = sequence * final_row + head * final_head + key.to(tl.int64) * final_key
        store_state(final, 4, final_offsets, value, final_value, state, inside, narrow)


@triton.jit
def _lengths(rows, present, width, COLUMNS: tl.constexpr):
    squares = tl.full((CHUNK,), 0, tl.float32)
    for start in range(0, width, COLUMNS):
        column = (start + tl.arange(0, COLUMNS))[None, :]
        tile = widen(tl.load(rows + column, present[:, None] & (column < width), 0.0))
        squares += tl.sum(tile * tile, 1)
    return tl.sqrt(squares)
