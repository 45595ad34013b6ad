"""The first kernel of the KDA prefill: all that needs no state, for one chunk and head a program.

It leaves `records` [H, B * T, 3 * K + V + 64] and `decays` [H, slots, K] for `scan.py`. A token's
record holds its rows of w, of the keys decayed to the chunk's end, of the queries decayed from its
start, of u and of the scores. Records have the dtype of the MMAs' operands. `decays` are those of
whole chunks, in fp32.

Rows of q, k, v and g are contiguous and aligned, and `key_dim` and `value_dim` are multiples of 8.
No program's arithmetic depends on where its sequence lies, so the bits are batch-invariant.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, widen
from tilewright.ops.gated_delta_rule.kda.triton.stages import (
    decayed_products,
    gate_operand,
    since_start,
    to_end,
)
from tilewright.ops.gated_delta_rule.triton.inputs import (
    any_log_decay,
    load_floats,
    norm_factor,
    rows_at,
)
from tilewright.ops.gated_delta_rule.triton.packing import find_chunk
from tilewright.ops.gated_delta_rule.triton.stages import CHUNK, solve, w_or_u


@kernel
def kda_prepare(
    q,
    k,
    v,
    g,
    records,
    decays,
    lower_bound: tl.float32,
    beta: tl.int64,
    a_log: tl.int64,
    dt_bias: tl.int64,
    bounds: tl.int64,
    batches: tl.int64,
    tokens: tl.int64,
    sequences: tl.int64,
    slots: tl.int64,
    heads: tl.int32,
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
    g_batch: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    channels: tl.int32,
    beta_size: tl.int32,
    beta_batch: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    a_log_size: tl.int32,
    a_log_head: tl.int64,
    dt_bias_size: tl.int32,
    dt_bias_step: tl.int64,
    normalise: tl.int32,
    sigmoid: tl.int32,
    COLUMNS: tl.constexpr,
    BOUNDED: tl.constexpr,
    MILD: tl.constexpr,
):
    """The decays go in steps of COLUMNS. `channels` is K before it was rounded up."""
    narrow: tl.constexpr = q.dtype.element_ty
    dtype: tl.constexpr = records.dtype.element_ty
    slot, head = (tl.program_id(0) // heads).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    batch, first, end = find_chunk(slot, bounds, bounds_size, bounds_step, sequences, tokens)
    if first >= end:
        return
    rows, columns = tl.arange(0, CHUNK), tl.arange(0, COLUMNS)
    token = first + rows
    present = token < end

    key_dim, value_dim = multiple_of(key_dim, 8), multiple_of(value_dim, 8)
    q = rows_at(q, batch * q_batch + head * q_head, token, q_token)
    k = rows_at(k, batch * k_batch + head * k_head, token, k_token)
    g = rows_at(g, batch * g_batch + head * g_head, token, g_token)
    record = (head * batches + batch) * tokens + token
    w = rows_at(records, head * 0, record, 3 * key_dim + value_dim + CHUNK)
    decays += (head * slots + slot) * key_dim

    q_norm, k_norm, own_scores = _norms(q, k, present, key_dim, normalise, 2 * COLUMNS)
    qkt, kkt = tl.full((CHUNK, CHUNK), 0, tl.float32), tl.full((CHUNK, CHUNK), 0, tl.float32)
    for start in range(0, key_dim, COLUMNS):
        column = start + columns
        inside = present[:, None] & (column < key_dim)[None, :]
        q_tile = tl.load(q + column[None, :], inside, 0.0)
        k_tile = tl.load(k + column[None, :], inside, 0.0)
        gates = widen(tl.load(g + column[None, :], inside, 0.0))
        if a_log_size != 0:
            rate = load_floats(a_log, a_log_size, head * a_log_head, True, narrow)
            bias_offsets = (head * channels + column) * dt_bias_step
            bias = load_floats(dt_bias, dt_bias_size, bias_offsets, column < channels, narrow)
            gates = any_log_decay(gates, rate, bias[None, :], lower_bound, BOUNDED)
        gates, whole = gate_operand(tl.where(inside, gates, 0.0), dtype)
        tl.store(decays + column, whole, column < key_dim)

        q_tile, k_tile = q_norm[:, None] * widen(q_tile), k_norm[:, None] * widen(k_tile)
        own, so_far = w + column[None, :], since_start(gates)
        tl.store(own, round_to(so_far * k_tile, dtype), inside)  # until w takes its place
        tl.store(own + 2 * key_dim, round_to(so_far * q_tile, dtype), inside)
        tl.store(own + key_dim, round_to(to_end(gates) * k_tile, dtype), inside)
        qkt, kkt = decayed_products(q_tile, k_tile, gates, qkt, kkt, dtype, MILD)

    below, diagonal = rows[:, None] > rows[None, :], rows[:, None] == rows[None, :]
    scores = tl.where(below, qkt, tl.where(diagonal, own_scores[:, None], 0.0))
    u = w + 3 * key_dim
    tl.store(u + value_dim + rows[None, :], round_to(scores, dtype), present[:, None])

    offsets = batch * beta_batch + token * beta_token + head * beta_head
    betas = load_floats(beta, beta_size, offsets, present, narrow)
    if sigmoid != 0:
        betas = tl.where(present, tl.sigmoid(betas), 0.0)
    inverse = solve(tl.where(below, betas[:, None] * kkt, 0.0), dtype == tl.float32)
    weights = inverse * betas[None, :]
    tl.debug_barrier()  # other threads stored the decayed keys
    _store_weighted(w, weights, w, present, key_dim, 2 * COLUMNS)
    v = rows_at(v, batch * v_batch + head * v_head, token, v_token)
    _store_weighted(u, weights, v, present, value_dim, 2 * COLUMNS)


@triton.jit
def _norms(q, k, present, key_dim, normalise, COLUMNS: tl.constexpr):
    """The factors of the rows of q and of k, and each token's score with itself."""
    qq = tl.full((CHUNK,), 0, tl.float32)
    kk, qk = qq, qq
    for start in range(0, key_dim, COLUMNS):
        column = (start + tl.arange(0, COLUMNS))[None, :]
        inside = present[:, None] & (column < key_dim)
        q_tile = widen(tl.load(q + column, inside, 0.0))
        k_tile = widen(tl.load(k + column, inside, 0.0))
        qq += tl.sum(q_tile * q_tile, 1)
        kk += tl.sum(k_tile * k_tile, 1)
        qk += tl.sum(q_tile * k_tile, 1)
    q_norm, k_norm = norm_factor(qq, normalise), norm_factor(kk, normalise)
    return q_norm, k_norm, qk * q_norm * k_norm


@triton.jit
def _store_weighted(target, weights, source, present, width, COLUMNS: tl.constexpr):
    """`target = weights @ source`. The two may be the same rows."""
    dtype: tl.constexpr = target.dtype.element_ty
    for start in range(0, width, COLUMNS):
        column = (start + tl.arange(0, COLUMNS))[None, :]
        inside = present[:, None] & (column < width)
        tile = tl.load(source + column, inside, 0.0).to(dtype)
        tl.store(target + column, round_to(w_or_u(weights, tile), dtype), inside)
