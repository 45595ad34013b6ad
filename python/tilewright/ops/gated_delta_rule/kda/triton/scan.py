"""The second kernel of the KDA prefill: the state pass, fused with the output.

A program keeps VALUES columns of one state in registers, and walks through the records that
`prepare.py` left for its sequence. So no per-chunk state reaches memory.
"""

import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, widen
from tilewright.ops.gated_delta_rule.kda.triton.inputs import state_tile
from tilewright.ops.gated_delta_rule.triton.inputs import rows_at, state_row
from tilewright.ops.gated_delta_rule.triton.packing import find_sequence
from tilewright.ops.gated_delta_rule.triton.stages import CHUNK, mma, state_mma, state_pass


@kernel
def kda_scan(
    o,
    records,
    decays,
    states,
    final,
    scale: tl.float32,
    indices: tl.int64,
    order: tl.int64,
    sequence_count: tl.int64,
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
    o_batch: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    state_rows: tl.int64,
    state_keys: tl.int32,
    state_values: tl.int32,
    states_row: tl.int64,
    states_head: tl.int64,
    states_key: tl.int64,
    states_value: tl.int64,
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
    STATE_VECTORS: tl.constexpr,
    FINAL_VECTORS: tl.constexpr,
):
    """`states` and `final` may be None. `state_keys` and `state_values` are the true K and V.

    Sequences N and N + 1, if the grid has them, are the tokens outside the bounds, as padding.
    """
    dtype: tl.constexpr = o.dtype.element_ty
    key_dim, value_dim = multiple_of(key_dim, 8), multiple_of(value_dim, 8)
    blocks = (value_dim + (VALUES - 1)) // VALUES
    head = (tl.program_id(0) // blocks % heads).to(tl.int64)
    packing = (bounds, bounds_size, bounds_step, sequences, tokens)
    sequence, served, batch, first, end, slot = find_sequence(
        tl.program_id(0) // blocks // heads, planned, order, sequence_count, *packing
    )
    row, live = sequence, sequence < served
    if live:
        row, live = state_row(sequence, indices, indices_size, indices_step, null_index, state_rows)

    rows, key = tl.arange(0, CHUNK), tl.arange(0, KEYS)
    value = tl.program_id(0) % blocks * VALUES + tl.arange(0, VALUES)
    state = tl.full((KEYS, VALUES), 0, tl.float32)
    if states is not None:
        states += row * states_row + head * states_head
        tile, inside = state_tile(
            states, key, value, state_keys, state_values, states_key, states_value, STATE_VECTORS
        )
        state = widen(tl.load(tile, live & inside, 0.0))

    width = 3 * key_dim + value_dim + CHUNK
    o = rows_at(o, batch * o_batch + head * o_head, first + rows, o_token) + value[None, :]
    o_step = multiple_of(o_token, 8).to(tl.int64)
    records = rows_at(records, head * 0, (head * batches + batch) * tokens + first + rows, width)
    decays += (head * slots + slot) * key_dim + key
    decay = tl.load(decays, live & (first < end) & (key < key_dim), 0.0)
    for start in range(0, tl.where(live, end - first, 0), CHUNK):
        present = start + rows < end - first
        by_key = present[:, None] & (key < key_dim)[None, :]
        by_value = present[:, None] & (value < value_dim)[None, :]
        chunk = records + tl.cast(start, tl.int64) * width
        w = tl.load(chunk + key[None, :], by_key, 0.0)
        keys = tl.load(chunk + key_dim + key[None, :], by_key, 0.0)
        queries = tl.load(chunk + 2 * key_dim + key[None, :], by_key, 0.0)
        u = tl.load(chunk + 3 * key_dim + value[None, :], by_value, 0.0)
        scores = tl.load(chunk + (3 * key_dim + value_dim) + rows[None, :], present[:, None], 0.0)
        # The pipeliner loads only operands ahead, so the decays are fetched a chunk early.
        has_next = (start + CHUNK < end - first) & (key < key_dim)
        next_decay = tl.load(decays + (start // CHUNK + 1) * key_dim, has_next, 0.0)
        state, operand, new_values = state_pass(state, w, u, keys, decay[:, None])
        outputs = mma(scores, new_values, state_mma(queries, operand, None))
        tl.store(o + start * o_step, round_to(scale * outputs, dtype), by_value)
        decay = next_decay
    for start in range(0, tl.where(live, 0, end - first), CHUNK):
        by_value = (start + rows < end - first)[:, None] & (value < value_dim)[None, :]
        tl.store(o + start * o_step, round_to(tl.full(o.shape, 0, tl.float32), dtype), by_value)

    if states is not None:
        is_pool = indices_size != 0
        tl.store(tile, round_to(state, states.dtype.element_ty), is_pool & live & inside)
    if final is not None:
        final += sequence * final_row + head * final_head
        tile, inside = state_tile(
            final, key, value, state_keys, state_values, final_key, final_value, FINAL_VECTORS
        )
        tl.store(tile, state, (sequence < sequences) & inside)
