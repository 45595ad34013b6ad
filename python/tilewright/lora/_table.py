"""The layout of a plan's table: one int32 tensor that every back end reads.

counts  for each size in TILE_SIZES, how many tiles have an adapter, and how many there are in all
tiles   for each size in TILE_SIZES, records of (adapter, start, count, 0)
ids     [max_tokens]  each token's adapter, with -1 for every kind of padding
order   [max_tokens]  the tokens, sorted stably by adapter, base-model tokens last

The kernels take the counts from the first four words.

A tile is `order[start : start + count]`: up to `size` tokens of one adapter. Tiles follow `order`,
so those of the base model, whose adapter is -1, come last. After them, up to
`most_tiles(size, tokens, max_loras + 1)`, records are (-1, 0, 0, 0).

The CUDA kernels read the table before the kernel just ahead of them in the stream has ended, so an
update ends with an ordinary launch that writes none of it.
"""

from typing import NamedTuple

TILE_SIZES = (16, 128)
TILE_FIELDS = 4


def most_tiles(size: int, tokens: int, groups: int) -> int:
    """The most tiles that `tokens` tokens in `groups` groups can need."""
    return (tokens + (size - 1) * min(tokens, groups)) // size


class Layout(NamedTuple):
    """Where each part starts, in elements."""

    max_loras: int
    max_tokens: int

    def counts(self, size: int) -> int:
        return 2 * TILE_SIZES.index(size)

    def tiles(self, size: int) -> int:
        earlier = sum(self._tiles_length(smaller) for smaller in TILE_SIZES if smaller < size)
        return 2 * len(TILE_SIZES) + earlier

    @property
    def ids(self) -> int:
        return self.tiles(TILE_SIZES[-1]) + self._tiles_length(TILE_SIZES[-1])

    @property
    def order(self) -> int:
        return self.ids + self.max_tokens

    @property
    def length(self) -> int:
        return self.order + self.max_tokens

    def _tiles_length(self, size: int) -> int:
        return TILE_FIELDS * most_tiles(size, self.max_tokens, self.max_loras + 1)
