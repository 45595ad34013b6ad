"""How the CUDA prefill deals its work to blocks. It knows the token count, and not the lengths."""

from typing import NamedTuple

_NEVER = 1 << 30
_CHUNK = 64
_SHORTEST_PIECE = 256
_INVARIANT_PIECE = 4096
_COST_OF_CUTTING = 2.5  # a cut sequence takes about this many times one of its pieces


class Schedule(NamedTuple):
    cut_above: int  # longer sequences are cut
    piece_tokens: int
    cuts: int  # the most that there can be
    blocks: int


def choose(
    tokens: int,
    sequences: int,
    heads: int,
    *,
    in_order: bool,
    processors: int,
    batch_invariant: bool,
) -> Schedule:
    """`tokens` counts all sequences, which come longest first if `in_order`."""
    side_by_side = processors // (2 * heads)  # pieces that the GPU can run at once
    if side_by_side <= _COST_OF_CUTTING:
        cut_above = piece = _NEVER
    elif batch_invariant:
        piece, cut_above = _INVARIANT_PIECE, int(_COST_OF_CUTTING * _INVARIANT_PIECE)
    else:
        piece = max(-(-tokens // (side_by_side * _CHUNK)) * _CHUNK, _SHORTEST_PIECE)
        cut_above = int(_COST_OF_CUTTING * piece) + 1024
    cuts = (tokens - 1) // piece if tokens > cut_above and sequences else 0

    # Blocks that stay overlap one unit's end with the next one's start. Where units may be long
    # and uneven, the GPU's own scheduler does better.
    units = (cuts + sequences) * heads * 2
    stay = not cuts and (in_order or tokens <= 512 * sequences)
    blocks = min(units, processors // 2 * 2) if stay else units
    return Schedule(cut_above if cuts else _NEVER, piece, cuts, max(blocks, 2))
