"""The Triton kernel of the step.

A program owns one key head of one sequence, with all its value heads. So it alone reads and writes
those channels of `conv_state`, and it has all of V for the norm. It runs three stages: the
convolution, the rule on VALUES rows of a state at a time, and the gated norm. They hand over
through the program's own fp32 `scratch`, in which a token has its q, k, v and then raw outputs.

Nothing depends on the batch but the size of the grid.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, tile, widen
from tilewright.ops.gated_delta_rule.net import calls
from tilewright.ops.gated_delta_rule.net.triton.stages import (
    HISTORY,
    convolve,
    gated_norm,
    load_taps,
    store_history,
)
from tilewright.ops.gated_delta_rule.triton.inputs import (
    load_index,
    log_decay,
    norm_factor,
    state_row,
)
from tilewright.ops.gated_delta_rule.triton.packing import packed_sequence

_DRAFTS = tl.constexpr(calls.MAX_DRAFTS)
_CHANNELS = tl.constexpr(128)  # that are convolved at a time


@kernel
def step(
    qkv,
    z,
    g,
    beta,
    conv_weight,
    conv_bias,
    a_log,
    dt_bias,
    norm_weight,
    conv_state,
    states,
    o,
    records,
    scratch,
    eps: tl.float32,
    indices: tl.int64,
    bounds: tl.int64,
    counts: tl.int64,
    scale: tl.float32,
    tokens: tl.int64,
    sequences: tl.int64,
    drafts: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    rows: tl.int64,
    null_index: tl.int32,
    silu: tl.int32,
    qkv_token: tl.int64,
    qkv_channel: tl.int64,
    z_token: tl.int64,
    z_head: tl.int64,
    z_value: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    beta_token: tl.int64,
    beta_head: tl.int64,
    weight_channel: tl.int64,
    weight_tap: tl.int64,
    bias_channel: tl.int64,
    a_log_head: tl.int64,
    dt_bias_head: tl.int64,
    norm_value: tl.int64,
    conv_row: tl.int64,
    conv_channel: tl.int64,
    conv_column: tl.int64,
    states_row: tl.int64,
    states_head: tl.int64,
    states_value: tl.int64,
    states_key: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    o_value: tl.int64,
    records_row: tl.int64,
    records_token: tl.int64,
    records_entry: tl.int64,
    indices_size: tl.int32,
    indices_sequence: tl.int64,
    indices_draft: tl.int64,
    bounds_size: tl.int32,
    bounds_step: tl.int64,
    counts_size: tl.int32,
    counts_step: tl.int64,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ALL_VALUES: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """Sequences N and N + 1, if the grid has them, are the tokens outside the bounds, as padding.

    `records` may be None. ALIGNED promises states in aligned vectors along K.
    """
    program = tl.program_id(0).to(tl.int64)
    sequence, key_head = program // heads, program % heads
    first, end = sequence, sequence + 1
    if bounds_size != 0:
        first, end = packed_sequence(sequence, bounds, bounds_size, bounds_step, sequences, tokens)
    length = tl.maximum(end - first, 0)
    own_rows = (indices + sequence * indices_sequence * indices_size, indices_size, indices_draft)
    accepted, home, start, live = sequence * 0 + 1, sequence, sequence, sequence < sequences
    if live & (counts_size != 0):
        accepted = load_index(counts, counts_size, sequence * counts_step)
    replayed = accepted * 0 if records is None else accepted - 1
    live &= (accepted >= 1) & (accepted <= drafts) & (length + replayed >= 1) & (length <= drafts)
    if live:
        home, has_home = state_row(sequence * 0, *own_rows, null_index, rows)
        start, has_start = state_row(accepted - 1 - replayed, *own_rows, null_index, rows)
        live = has_home & has_start

    first_head, column = key_head * group, tl.arange(0, ALL_VALUES).to(tl.int64)
    is_column = column < value_dim
    o += first * o_token + first_head * o_head + column * o_value
    if not live:
        for row in range(length * group):
            zeros = round_to(tl.full(o.shape, 0, tl.float32), o.dtype.element_ty)
            tl.store(o + row // group * o_token + row % group * o_head, zeros, is_column)
        return

    channels = 2 * key_dim + group * value_dim
    width = channels + group * value_dim
    scratch += program * drafts * width
    draft = tl.arange(0, _DRAFTS)
    for block in range(0, channels, _CHANNELS):
        own = block + tl.arange(0, _CHANNELS)[:, None]
        channel = _channel(own, key_head, heads, key_dim, group * value_dim)
        is_channel = own < channels
        inputs = qkv + first * qkv_token + channel * qkv_channel
        history = conv_state + home * conv_row + channel * conv_channel
        source = (inputs, qkv_token, history + (accepted - 1) * conv_column, conv_column, live)
        bias, taps = load_taps(
            conv_weight, weight_channel, weight_tap, conv_bias, bias_channel, channel, is_channel
        )
        present = (draft < length)[None, :] & is_channel
        mixed = convolve(source, draft, present, bias, taps)
        tl.store(scratch + draft[None, :] * width + own, mixed, present)
        stored = tl.maximum(length, 1) + (HISTORY - 1)
        store_history(history, conv_column, source, length, stored, is_channel, 2 * _DRAFTS)
    tl.debug_barrier()

    key = tl.arange(0, KEYS)
    is_key = key < (multiple_of(key_dim, 8) if ALIGNED else key_dim)
    blocks = (value_dim + (VALUES - 1)) // VALUES
    for block in range(group * blocks):
        member, value = block // blocks, block % blocks * VALUES + tl.arange(0, VALUES)
        head, is_value = first_head + member, value < value_dim
        rate = widen(tl.load(a_log + head * a_log_head))
        shift = widen(tl.load(dt_bias + head * dt_bias_head))
        in_row = states + head * states_head + value.to(tl.int64) * states_value
        inside = is_value[:, None] & is_key[None, :]
        state = tl.load(tile(in_row + start * states_row, key, states_key, ALIGNED), inside, 0.0)
        if records is not None:
            record = records + home * records_row
            own_key = record + (key_head * key_dim + key) * records_entry
            own_writes = record + (heads * key_dim + head * value_dim + value) * records_entry
            own_decay = (
                record + (heads * (key_dim + group * value_dim.to(tl.int64)) + head) * records_entry
            )
            for t in range(replayed):
                k = tl.load(own_key + t * records_token, is_key, 0.0)
                writes = tl.load(own_writes + t * records_token, is_value, 0.0)
                decayed = widen(state) * tl.load(own_decay + t * records_token)
                state = round_to(_update(decayed, k, writes), state.dtype)
            tl.debug_barrier()  # every thread has read what the tokens overwrite
            if length == 0:
                tl.store(tile(in_row + home * states_row, key, states_key, ALIGNED), state, inside)
        for t in range(length):
            token = scratch + t * width
            q, k = _unit(token, key, is_key), _unit(token + key_dim, key, is_key)
            values = token + member * value_dim + value
            v = tl.load(values + 2 * key_dim, is_value, 0.0)
            gate = log_decay(widen(tl.load(g + (first + t) * g_token + head * g_head)), rate, shift)
            strength = widen(tl.load(beta + (first + t) * beta_token + head * beta_head))
            decay = tl.exp(gate)
            decayed = widen(state) * decay
            writes = tl.sigmoid(strength) * (v - tl.sum(decayed * k[None, :], 1))
            exact = _update(decayed, k, writes)
            tl.store(values + channels, scale * tl.sum(exact * q[None, :], 1), is_value)
            state = round_to(exact, state.dtype)
            if records is None:
                row, has_row = state_row(sequence * 0 + t, *own_rows, null_index, rows)
            else:  # the last block to read a part of the old record writes the new one
                row, has_row, at = home, t == 0, (t - 1) * records_token
                tl.store(own_writes + at, writes, is_value & (t > 0))
                tl.store(own_decay + at, decay, (block % blocks == blocks - 1) & (t > 0))
                tl.store(own_key + at, k, is_key & (block == group * blocks - 1) & (t > 0))
            target = tile(in_row + row * states_row, key, states_key, ALIGNED)
            tl.store(target, state, inside & has_row)
    tl.debug_barrier()

    weight = widen(tl.load(norm_weight + column * norm_value, is_column, 0.0))
    z += first * z_token + first_head * z_head + column * z_value
    for pair in range(length * group):
        t, member = pair // group, pair % group
        raw = tl.load(scratch + t * width + channels + member * value_dim + column, is_column, 0.0)
        gates = widen(tl.load(z + t * z_token + member * z_head, is_column, 0.0))
        normed = round_to(gated_norm(raw, gates, weight, value_dim, eps, silu), o.dtype.element_ty)
        tl.store(o + t * o_token + member * o_head, normed, is_column)


@triton.jit
def _channel(own, key_head, heads, key_dim, values):
    """Where a key head's own channels, which are its q, its k and `values` of v, lie in qkv."""
    of_q = key_head * key_dim + own
    of_k = of_q + (heads - 1) * key_dim
    of_v = 2 * (heads - 1) * key_dim + key_head * values + own
    return tl.where(own < key_dim, of_q, tl.where(own < 2 * key_dim, of_k, of_v))


@triton.jit
def _update(decayed, k, writes):
    """Fused by hand, so that a replay rounds as its token did."""
    return tl.fma(writes[:, None], k[None, :], decayed)


@triton.jit
def _unit(row, key, is_key):
    x = tl.load(row + key, is_key, 0.0)
    return x * norm_factor(tl.sum(x * x, 0), 1)
