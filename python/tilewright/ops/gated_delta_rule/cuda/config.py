"""How the CUDA prefill deals its work to blocks. It knows the token count, and not the lengths."""

from typing import NamedTuple

_NEVER = 1 << 30
_CHUNK = 64
_SHORTEST_PIECE = 3 * _CHUNK
_INVARIANT_PIECE, _INVARIANT_CUT_ABOVE = 4096, 10240
_MIN_PIECES = 4  # with three, cutting gains nothing

# The time model, in microseconds, leaves out what every call pays.
_UNCUT_CHUNK_US = 1.1  # with so few heads, a third block solves for each pair
_PIECE_CHUNK_US = 3.05  # for both passes
_LAUNCHES_US = 3.5
_JOIN_US, _JOIN_HEAD_US = 1.4, 0.2  # for each piece


class Schedule(NamedTuple):
    cut_above: int  # longer sequences are cut
    piece_tokens: int
    cuts: int  # the most that there can be
    clusters: int


def choose(
    tokens: int,
    sequences: int,
    heads: int,
    *,
    longest: int,
    may_cut: bool = True,
    in_order: bool,
    num_sms: int,
    batch_invariant: bool,
) -> Schedule:
    """`tokens` counts all sequences, which come longest first if `in_order`.

    None is cut unless `may_cut`, and one of `longest` tokens would be.
    """
    pairs = num_sms // 2
    max_pieces = pairs // heads + 1  # the first pass leaves out the last, the second the first
    if max_pieces < _MIN_PIECES:
        cut_above = piece = _NEVER
    elif batch_invariant:
        piece, cut_above = _INVARIANT_PIECE, _INVARIANT_CUT_ABOVE
    else:
        counts = range(_MIN_PIECES, max_pieces + 1)
        cut_above, piece = min(_cut(tokens, heads, count) for count in counts)
    cuts = (tokens - 1) // piece if may_cut and longest > cut_above and sequences else 0

    units = (cuts + sequences) * heads
    stay = blocks_stay(tokens, sequences, in_order and not cuts)
    clusters = max(min(units, pairs) if stay else units, 1)
    return Schedule(cut_above if cuts else _NEVER, piece, cuts, clusters)


def blocks_stay(tokens: int, sequences: int, are_even: bool) -> bool:
    """Blocks that stay overlap one unit's end with the next one's start.

    Where units may be long, and would not be dealt evenly, the GPU's own scheduler does better.
    """
    return are_even or tokens <= 512 * sequences


def _cut(tokens: int, heads: int, pieces: int) -> tuple[int, int]:
    """How many tokens an uncut sequence gets through while these pieces run, and their length."""
    piece = max(-(-tokens // (pieces * _CHUNK)) * _CHUNK, _SHORTEST_PIECE)
    join = pieces * (_JOIN_US + heads * _JOIN_HEAD_US)
    time = piece // _CHUNK * _PIECE_CHUNK_US + _LAUNCHES_US + join
    return round(time / _UNCUT_CHUNK_US) * _CHUNK, piece
