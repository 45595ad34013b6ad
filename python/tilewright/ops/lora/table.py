"""The layout of a plan's table: one int32 tensor that every back end reads.

header  for each size in TILE_SIZES, how many tiles there are; the update's tokens; the spread
tiles   for each size in TILE_SIZES, records of (adapter, start, count, first token)
ids     [max_tokens]  each token's adapter, with -1 for every kind of padding
order   [max_tokens]  the tokens, sorted stably by adapter, base-model tokens last

A tile is `order[start : start + count]`: up to `size` tokens of one adapter. Tiles follow `order`,
and the base model has none. What lies past the header's counts is left over from earlier updates.

The spread says how far adapters are scattered over the tokens: it is the count of different ones
in each run of SPREAD_RUN tokens, summed. Slots that are equal modulo SPREAD_SLOTS count as one.

A call may have other tokens than the update, as when a CUDA graph replays it. It serves those that
both have. A tile's tokens ascend, so that is the start of each tile whose first token it has.

The CUDA kernels read the table before the kernel just ahead of them in the stream has ended, so an
update ends with an ordinary launch that writes none of it.
"""

from typing import NamedTuple

TILE_SIZES = (16, 128)
TILE_FIELDS = 4
TOKENS_FIELD = len(TILE_SIZES)  # of the header
SPREAD_FIELD, SPREAD_RUN, SPREAD_SLOTS = TOKENS_FIELD + 1, 128, 64
_HEADER_FIELDS = 4


def max_tiles(size: int, tokens: int, groups: int) -> int:
    """The most tiles that `tokens` tokens in `groups` groups can need."""
    return (tokens + (size - 1) * min(tokens, groups)) // size


class Layout(NamedTuple):
    """Where each part starts, in elements."""

    max_loras: int
    max_tokens: int

    def tiles(self, size: int) -> int:
        earlier = sum(self._tiles_length(smaller) for smaller in TILE_SIZES if smaller < size)
        return _HEADER_FIELDS + earlier

    @property
    def ids(self) -> int:
        return self.tiles(TILE_SIZES[-1]) + self._tiles_length(TILE_SIZES[-1])

    @property
    def order(self) -> int:
        return self.ids + self.max_tokens

    @property
    def starts(self) -> tuple[int, ...]:
        """Of each part after the header, in order."""
        return *map(self.tiles, TILE_SIZES), self.ids, self.order

    @property
    def length(self) -> int:
        return self.order + self.max_tokens

    def _tiles_length(self, size: int) -> int:
        return TILE_FIELDS * max_tiles(size, self.max_tokens, self.max_loras)
