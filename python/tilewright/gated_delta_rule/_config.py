"""How the CUDA prefill deals its work to blocks. It knows the token count, and not the lengths."""

from typing import NamedTuple

_NEVER = 1 << 30
_CHUNK = 64
_SHORTEST_PIECE, _INVARIANT_PIECE = 3, 64  # chunks
_FEWEST_PIECES = 4  # that must fit in the GPU's two passes for cutting to pay

# The time model counts in chunks of an uncut sequence.
_PIECE_COST = 2.2  # of each chunk of a piece, which two passes go through on a full GPU
_LAUNCHES_COST = 9.0
_JOIN_COST = 1.0  # of each piece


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
    clusters = processors // 2
    most_pieces = clusters // heads + 1  # the first pass leaves out the last, the second the first
    if most_pieces < _FEWEST_PIECES:
        cut_above = piece = _NEVER
    elif batch_invariant:
        piece, cut_above = _INVARIANT_PIECE * _CHUNK, _break_even(_INVARIANT_PIECE, 3)
    else:
        cut_above, piece = _fastest_cut(tokens, most_pieces)
    cuts = (tokens - 1) // piece if tokens > cut_above and sequences else 0

    # Blocks that stay overlap one unit's end with the next one's start. Where units may be long
    # and uneven, the GPU's own scheduler does better.
    units = (cuts + sequences) * heads
    stay = (in_order and not cuts) or tokens <= 512 * sequences
    blocks = 2 * max(min(units, clusters) if stay else units, 1)
    return Schedule(cut_above if cuts else _NEVER, piece, cuts, blocks)


def _break_even(chunks: int, pieces: int) -> int:
    """The tokens that an uncut sequence gets through while these pieces of `chunks` run."""
    return round(_PIECE_COST * chunks + _LAUNCHES_COST + _JOIN_COST * pieces) * _CHUNK


def _fastest_cut(tokens: int, most_pieces: int) -> tuple[int, int]:
    """The break-even, and the tokens of a piece."""
    lengths = {pieces: -(-tokens // (pieces * _CHUNK)) for pieces in range(3, most_pieces + 1)}
    return min(
        (_break_even(max(chunks, _SHORTEST_PIECE), pieces), max(chunks, _SHORTEST_PIECE) * _CHUNK)
        for pieces, chunks in lengths.items()
    )
