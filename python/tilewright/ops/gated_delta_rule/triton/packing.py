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
