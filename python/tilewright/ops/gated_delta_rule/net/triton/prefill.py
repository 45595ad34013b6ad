"""The Triton kernels that go around the rule's two in a prefill.

`route_sequences` settles each sequence's rows once, so that the others need not judge an index.
`convolve_chunks` writes the rule's q, k and v, and `norm_outputs` finishes its outputs.
No program's arithmetic depends on where its sequence lies, so the bits are batch-invariant.
"""

import triton.language as tl

from tilewright._runtime.triton_support import aligned, kernel, multiple_of, round_to, tile, widen
from tilewright.ops.gated_delta_rule.net.triton.stages import (
    HISTORY,
    TAPS,
    convolve,
    gated_norm,
    load_taps,
    store_history,
)
from tilewright.ops.gated_delta_rule.triton.inputs import load_index, state_row
from tilewright.ops.gated_delta_rule.triton.packing import packed_chunk, packed_sequence
from tilewright.ops.gated_delta_rule.triton.routes import load_route, store_route
from tilewright.ops.gated_delta_rule.triton.stages import CHUNK

_TOKENS = tl.constexpr(16)  # that are convolved at a time


@kernel
def route_sequences(
    homes,
    routes,
    bounds: tl.int64,
    indices: tl.int64,
    flags: tl.int64,
    offsets: tl.int64,
    saves: tl.int64,
    tokens: tl.int64,
    sequences: tl.int64,
    rows: tl.int64,
    null_index: tl.int32,
    indices_size: tl.int32,
    indices_step: tl.int64,
    flags_size: tl.int32,
    flags_step: tl.int64,
    offsets_size: tl.int32,
    offsets_step: tl.int64,
    saves_size: tl.int32,
    saves_step: tl.int64,
):
    """`homes` gets each sequence's row, or -1 if it is padding or empty."""
    sequence = tl.program_id(0).to(tl.int64)
    first, end = packed_sequence(sequence, bounds, 4, 1, sequences, tokens)
    home, live = state_row(sequence, indices, indices_size, indices_step, null_index, rows)
    live &= first < end
    resumes, offset, checkpoint = live, sequence * 0, sequence * 0
    if flags_size != 0:
        resumes &= tl.load(flags.to(tl.pointer_type(tl.int8)) + sequence * flags_step) != 0
    if live & (offsets_size != 0):
        checkpoint, has_row = state_row(sequence, saves, saves_size, saves_step, null_index, rows)
        offset = load_index(offsets, offsets_size, sequence * offsets_step)
        is_reached = (offset > 0) & (offset <= end - first) & (offset % CHUNK == 0)
        offset = tl.where(has_row & is_reached, offset, 0)
    tl.store(homes + sequence, tl.where(live, home, -1))
    store_route(routes, sequence, resumes, offset, checkpoint)


@kernel
def convolve_chunks(
    qkv,
    conv_weight,
    conv_bias,
    conv_state,
    mixed,
    homes,
    routes,
    bounds: tl.int64,
    tokens: tl.int64,
    sequences: tl.int64,
    channels: tl.int32,
    qkv_token: tl.int64,
    qkv_channel: tl.int64,
    weight_channel: tl.int64,
    weight_tap: tl.int64,
    bias_channel: tl.int64,
    conv_row: tl.int64,
    conv_channel: tl.int64,
    conv_column: tl.int64,
    CHANNELS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """A program takes CHANNELS of one chunk. ALIGNED promises rows of aligned runs of 8 values.

    Only a sequence's first chunk reads its history, so that program also writes its rows.
    """
    blocks = (channels + (CHANNELS - 1)) // CHANNELS
    slot = (tl.program_id(0) // blocks).to(tl.int64)
    sequence, start, first, end = packed_chunk(slot, bounds, 4, 1, sequences, tokens)
    home = tl.load(homes + sequence)
    if (first >= end) | (home < 0):
        return
    resumes, offset, checkpoint = load_route(routes, sequence)

    if ALIGNED:
        channels, qkv_token = multiple_of(channels, 8), multiple_of(qkv_token, 8)
    channel = (tl.program_id(0) % blocks * CHANNELS + tl.arange(0, CHANNELS)).to(tl.int64)
    inputs = aligned(qkv + start * qkv_token + channel * (1 if ALIGNED else qkv_channel), ALIGNED)
    outputs = aligned(mixed + start * channels + channel, ALIGNED)[:, None]
    channel = channel[:, None]
    is_channel, in_row = channel < channels, conv_state + channel * conv_channel
    history = in_row + home * conv_row
    bias, taps = load_taps(
        conv_weight, weight_channel, weight_tap, conv_bias, bias_channel, channel, is_channel
    )
    length = end - start
    for block in range(first - start, tl.minimum(first - start + CHUNK, length), _TOKENS):
        place = block + tl.arange(0, _TOKENS).to(tl.int64)
        present = (place < length)[None, :] & is_channel
        source = (inputs[:, None], qkv_token, history, conv_column, resumes & (block == 0))
        values = round_to(convolve(source, place, present, bias, taps), mixed.dtype.element_ty)
        tl.store(outputs + place[None, :] * channels, values, present)

    if first == start:
        whole = (inputs[:, None], qkv_token, history, conv_column, resumes)
        if offset != 0:
            saved = in_row + checkpoint * conv_row
            store_history(saved, conv_column, whole, offset, HISTORY, is_channel, TAPS)
        store_history(history, conv_column, whole, length, HISTORY, is_channel, TAPS)


@kernel
def norm_outputs(
    raw,
    z,
    norm_weight,
    o,
    eps: tl.float32,
    pairs: tl.int64,
    heads: tl.int32,
    value_dim: tl.int32,
    silu: tl.int32,
    raw_token: tl.int64,
    raw_head: tl.int64,
    raw_value: tl.int64,
    z_token: tl.int64,
    z_head: tl.int64,
    z_value: tl.int64,
    norm_value: tl.int64,
    o_token: tl.int64,
    o_head: tl.int64,
    o_value: tl.int64,
    PAIRS: tl.constexpr,
    VALUES: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """A program takes PAIRS of a token and a head.

    The rule gives padding zeros, which must stay so whatever its `z` holds.
    """
    pair = tl.program_id(0).to(tl.int64) * PAIRS + tl.arange(0, PAIRS)
    token, head, value = pair // heads, pair % heads, tl.arange(0, VALUES)
    is_value = value < (multiple_of(value_dim, 8) if ALIGNED else value_dim)
    inside = (pair < pairs)[:, None] & is_value[None, :]
    raw = tile(raw + token * raw_token + head * raw_head, value, raw_value, ALIGNED)
    z = tile(z + token * z_token + head * z_head, value, z_value, ALIGNED)
    o = tile(o + token * o_token + head * o_head, value, o_value, ALIGNED)
    outputs, gates = widen(tl.load(raw, inside, 0.0)), widen(tl.load(z, inside, 0.0))
    weight = widen(tl.load(norm_weight + value.to(tl.int64) * norm_value, is_value, 0.0))
    normed = gated_norm(outputs, gates, weight[None, :], value_dim, eps, silu)
    is_padding = tl.sum(tl.abs(outputs), 1, keep_dims=True) == 0
    tl.store(o, round_to(tl.where(is_padding, 0.0, normed), o.dtype.element_ty), inside)
