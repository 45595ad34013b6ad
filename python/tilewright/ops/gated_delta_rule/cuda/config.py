"""How the CUDA prefill deals its work to blocks. It knows the token count, and not the lengths."""

from functools import cache
from typing import NamedTuple

_CHUNK = 64
_SHORTEST_PIECE = 3  # in chunks
_MIN_PIECES = 4  # with three, cutting gains nothing

# The time model, in microseconds.
_CALL_US = 9.0
_UNCUT_CHUNK_US = 1.33  # with so few heads, a third block solves for each pair
_PIECE_CHUNK_US = 3.0  # for both passes
_LAUNCHES_US, _HEAD_US = 8.5, 0.75
_JOIN_US = 1.4  # for each map

# How many times as long as in the default mode a lone sequence may take in batch-invariant mode.
_UNCUT_SLACK, _CUT_SLACK = 1.3, 1.25
_SETTLED_CHUNKS = 1024  # by this length, what each call pays no longer counts


class Cutting(NamedTuple):
    """A sequence's pieces are whole chunks, all equal but the last, and as short as this allows."""

    cut_above: int  # longer sequences are cut
    shortest_piece: int
    most_pieces: int

    def most_cuts(self, tokens: int, sequences: int, longest: int) -> int:
        if min(tokens, longest) <= self.cut_above:
            return 0
        long_sequences = min(sequences, tokens // (self.cut_above + 1))
        cuts_of_each = min((longest - 1) // self.shortest_piece, self.most_pieces - 1)
        return min(long_sequences * cuts_of_each, (tokens - 1) // self.shortest_piece)


_NO_CUTTING = Cutting(1 << 30, 1 << 30, 1)


class Schedule(NamedTuple):
    cutting: Cutting
    most_cuts: int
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
    most_pieces = pairs // heads + 1  # the first pass leaves out the last, the second the first
    if not may_cut or most_pieces < _MIN_PIECES:
        cutting = _NO_CUTTING
    elif batch_invariant:
        cutting = _invariant_cutting(heads, most_pieces)
    else:
        cutting = _fastest_cutting(tokens, heads, most_pieces)
    cuts = cutting.most_cuts(tokens, sequences, longest)

    units = (cuts + sequences) * heads
    stay = blocks_stay(tokens, sequences, in_order and not cuts)
    clusters = max(min(units, pairs) if stay else units, 1)
    return Schedule(cutting if cuts else _NO_CUTTING, cuts, clusters)


def blocks_stay(tokens: int, sequences: int, are_even: bool) -> bool:
    """Blocks that stay overlap one unit's end with the next one's start.

    Where units may be long, and would not be dealt evenly, the GPU's own scheduler does better.
    """
    return are_even or tokens <= 512 * sequences


def _fastest_cutting(tokens: int, heads: int, most_pieces: int) -> Cutting:
    """For all the tokens in one sequence. One that would end sooner than that is left whole."""
    time, piece = _fastest_piece(-(-tokens // _CHUNK), heads, most_pieces)
    uncut_chunks = round((time - _CALL_US) / _UNCUT_CHUNK_US)
    return Cutting(uncut_chunks * _CHUNK, piece * _CHUNK, most_pieces)


@cache
def _invariant_cutting(heads: int, most_pieces: int) -> Cutting:
    """Cutting only adds work where a batch fills the GPU, so it is as rare as the slack allows."""
    for chunks in range(1, _SETTLED_CHUNKS):
        fastest, piece = _fastest_piece(chunks, heads, most_pieces)
        if _uncut_us(chunks) > _UNCUT_SLACK * fastest:
            while _cut_us(chunks, piece + 1, heads) <= _CUT_SLACK * fastest:
                piece += 1
            return Cutting((chunks - 1) * _CHUNK, piece * _CHUNK, most_pieces)
    return _NO_CUTTING


def _fastest_piece(chunks: int, heads: int, most_pieces: int) -> tuple[float, int]:
    """The time of a lone sequence, and the chunks of its pieces."""
    counts = range(_MIN_PIECES, most_pieces + 1)
    pieces = {max(-(-chunks // count), _SHORTEST_PIECE) for count in counts}
    return min((_cut_us(chunks, piece, heads), piece) for piece in pieces)


def _uncut_us(chunks: int) -> float:
    return _CALL_US + chunks * _UNCUT_CHUNK_US


def _cut_us(chunks: int, piece: int, heads: int) -> float:
    maps = max(-(-chunks // piece) - 2, 0)
    return _CALL_US + _LAUNCHES_US + heads * _HEAD_US + piece * _PIECE_CHUNK_US + maps * _JOIN_US
