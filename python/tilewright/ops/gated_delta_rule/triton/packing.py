"""Where packed sequences and their chunks lie, from bounds that come as in `inputs.py`."""

import triton
import triton.language as tl

from tilewright.ops.gated_delta_rule.triton.inputs import load_index
from tilewright.ops.gated_delta_rule.triton.stages import CHUNK


@triton.jit
def _bound(place, bounds, size, step, tokens):
    return tl.minimum(tl.maximum(load_index(bounds, size, place * step), 0), tokens)


@triton.jit
def packed_sequence(sequence, bounds, size, step, sequences, tokens):
    """Its first token and its end. Sequence N lies after the last bound, N + 1 before the first."""
    first, end = sequence * 0, tokens.to(tl.int64)
    if sequence <= sequences:
        first = _bound(sequence, bounds, size, step, tokens)
    if sequence != sequences:
        end = _bound((sequence + 1) % (sequences + 2), bounds, size, step, tokens)
    return first, end


@triton.jit
def packed_chunk(slot, bounds, size, step, sequences, tokens):
    """The chunk's sequence, the first token of that and of the chunk, and the sequence's end.

    The chunks of sequence n take the slots from `bounds[n] // 64 + n` on. That leaves a few slots
    empty, and lets a binary search over the bounds stand in for a table.
    """
    low, high = slot * 0, sequences.to(tl.int64)
    while high - low > 1:
        middle = (low + high) // 2
        if _bound(middle, bounds, size, step, tokens) // CHUNK + middle <= slot:
            low = middle
        else:
            high = middle
    start = _bound(low, bounds, size, step, tokens)
    end = _bound(low + 1, bounds, size, step, tokens)
    place = slot - (start // CHUNK + low)
    return low, start, tl.where(place < 0, end, start + place * CHUNK), end


@triton.jit
def find_chunk(slot, bounds, size, step, sequences, tokens):
    """The batch of a dense or packed chunk, its first token, and its sequence's end."""
    if size == 0:
        chunks = (tokens + (CHUNK - 1)) // CHUNK
        batch, first, end = slot // chunks, slot % chunks * CHUNK, tokens.to(tl.int64)
    else:
        batch = slot * 0
        first, end = packed_chunk(slot, bounds, size, step, sequences, tokens)[2:]
    return batch, first, end


@triton.jit
def find_sequence(turn, planned, order, sequence_count, bounds, size, step, sequences, tokens):
    """The dense or packed sequence whose turn it is in a scan, and how many the scan serves.

    Then come its batch, its first token, its end and its first chunk's slot. A plan puts the
    longest first, unless this is a replay that has fewer sequences than the last update.
    """
    sequence, served = turn.to(tl.int64), sequences.to(tl.int64)
    if (planned != 0) & (sequence < sequences):
        count = tl.load(sequence_count.to(tl.pointer_type(tl.int32)))
        ordered = tl.load(order.to(tl.pointer_type(tl.int32)) + sequence)
        sequence = tl.where(count <= sequences, ordered, sequence)
        served = tl.minimum(served, count)
    if size == 0:
        batch, first, end = sequence, sequence * 0, tokens.to(tl.int64)
        slot = sequence * ((tokens + (CHUNK - 1)) // CHUNK)
    else:
        batch = sequence * 0
        first, end = packed_sequence(sequence, bounds, size, step, sequences, tokens)
        slot = first // CHUNK + sequence
    return sequence, served, batch, first, end, slot
