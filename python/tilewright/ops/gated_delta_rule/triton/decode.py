"""The Triton kernel of the decode step, for the delta rule and for KDA.

A program holds VALUES columns of one head's state in registers, applies the tokens one by one in
fp32, and writes the columns back. The state is nearly all of the traffic, so only its layout has
variants. Nothing depends on the batch but the size of the grid.
"""

import triton.language as tl

from tilewright._runtime.triton_support import kernel, round_to, widen
from tilewright.ops.gated_delta_rule.triton.inputs import (
    any_log_decay,
    load_floats,
    norm_factor,
    state_pointers,
    state_row,
)
from tilewright.ops.gated_delta_rule.triton.stages import write_and_read


@kernel
def decode(
    q,
    k,
    v,
    o,
    states,
    scale: tl.float32,
    lower_bound: tl.float32,
    g: tl.int64,
    beta: tl.int64,
    a_log: tl.int64,
    dt_bias: tl.int64,
    indices: tl.int64,
    tokens: tl.int32,
    heads: tl.int32,
    group: tl.int32,
    key_dim: tl.int32,
    value_dim: tl.int32,
    q_batch: tl.int64,
    q_token: tl.int64,
    q_head: tl.int64,
    q_column: tl.int64,
    k_batch: tl.int64,
    k_token: tl.int64,
    k_head: tl.int64,
    k_column: tl.int64,
    v_batch: tl.int64,
    v_token: tl.int64,
    v_head: tl.int64,
    v_column: tl.int64,
    o_batch: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    o_column: tl.int64,
    state_rows: tl.int64,
    states_row: tl.int64,
    states_head: tl.int64,
    states_key: tl.int64,
    states_value: tl.int64,
    indices_size: tl.int32,
    indices_step: tl.int64,
    null_index: tl.int32,
    g_size: tl.int32,
    g_batch: tl.int64,
    g_token: tl.int64,
    g_head: tl.int64,
    g_column: tl.int64,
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
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    VECTORS: tl.constexpr,
    KDA: tl.constexpr,
    BOUNDED: tl.constexpr,
):
    """VECTORS names the axis, "K" or "V", along which states are aligned runs of 8, if any."""
    dtype: tl.constexpr = q.dtype.element_ty
    blocks = (value_dim + (VALUES - 1)) // VALUES
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    batch = (tl.program_id(0) // blocks // heads).to(tl.int64)
    row, live = state_row(batch, indices, indices_size, indices_step, null_index, state_rows)

    key = tl.arange(0, KEYS).to(tl.int64)
    value = (tl.program_id(0) % blocks * VALUES + tl.arange(0, VALUES)).to(tl.int64)
    states += row * states_row + head * states_head
    tile, is_key, is_value = state_pointers(
        states, key, value, key_dim, value_dim, states_key, states_value, VECTORS
    )
    in_state = live & is_key[:, None] & is_value[None, :]
    state = widen(tl.load(tile, in_state, 0.0))

    q += batch * q_batch + head // group * q_head + key * q_column
    k += batch * k_batch + head // group * k_head + key * k_column
    v += batch * v_batch + head * v_head + value * v_column
    o += batch * o_batch + head * o_head + value * o_column
    g_offset, beta_offset = batch * g_batch + head * g_head, batch * beta_batch + head * beta_head
    if KDA:
        is_gate, bias_offset = is_key[:, None], (head * key_dim + key[:, None]) * dt_bias_step
        g_offset += key[:, None] * g_column
    else:
        is_gate, bias_offset = True, head * dt_bias_step
    for _ in range(tokens):
        query, keys = widen(tl.load(q, is_key, 0.0)), widen(tl.load(k, is_key, 0.0))
        values = widen(tl.load(v, is_value, 0.0))
        gate = load_floats(g, g_size, g_offset, is_gate, dtype)
        strength = load_floats(beta, beta_size, beta_offset, True, dtype)
        if a_log_size != 0:
            rate = load_floats(a_log, a_log_size, head * a_log_head, True, dtype)
            bias = load_floats(dt_bias, dt_bias_size, bias_offset, is_gate, dtype)
            gate = any_log_decay(gate, rate, bias, lower_bound, BOUNDED)
        if sigmoid != 0:
            strength = tl.sigmoid(strength)
        query *= norm_factor(tl.sum(query * query, 0), normalise)
        keys *= norm_factor(tl.sum(keys * keys, 0), normalise)

        state, outputs = write_and_read(state * tl.exp(gate), query, keys, values, strength)
        tl.store(o, round_to(tl.where(live, scale * outputs, 0.0), dtype), is_value)

        q += q_token
        k += k_token
        v += v_token
        o += o_token
        g_offset += g_token
        beta_offset += beta_token
    tl.store(tile, round_to(state, states.dtype.element_ty), in_state)
