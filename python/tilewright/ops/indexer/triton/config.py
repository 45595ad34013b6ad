"""The prolog's tiles, worked out for an H100 from bytes, registers and occupancy.

Whatever is compiled in follows from the model's sizes and the token count rounded up to a power of
two, so `warmup` reaches every variant. Only grids follow the exact counts.
"""

from typing import NamedTuple

import torch

from tilewright.ops.indexer.calls import BLOCK
from tilewright.ops.indexer.triton.sizes import Gpu


class Tile(NamedTuple):
    """A tile of a projection: its tokens, its K, and the pipeline's stages."""

    tokens: int
    block_k: int
    warps: int
    stages: int
    registers: int | None = None  # the most that a thread may have on Hopper


class PrologTiles(NamedTuple):
    query: Tile
    key: Tile
    max_parts: int  # that the K of the key's projection is split into
    finished_tokens: int  # by each program that adds those parts
    parts_at_once: int  # in that program's loads


# Weights bound the time. 64 heads and 68 parts give each of 132 SMs a stream of its own.
FEW = PrologTiles(Tile(16, 256, 8, 5), Tile(16, 64, 4, 3), 68, 1, 64)
SOME = PrologTiles(Tile(64, 128, 4, 4), Tile(64, 64, 4, 3), 28, 4, 8)
# Two query programs share an SM, so that one multiplies while the other encodes.
MANY = PrologTiles(Tile(128, 128, 8, 3, 128), Tile(64, 64, 4, 4), 14, 16, 4)
HUGE = PrologTiles(Tile(128, 128, 8, 3, 128), Tile(128, 64, 8, 4), 8, 16, 4)
INVARIANT = MANY._replace(max_parts=8)
NARROW = FEW._replace(max_parts=8, finished_tokens=16, parts_at_once=2)


def prolog_tiles(tokens: int, *, usual: bool, invariant: bool) -> PrologTiles:
    """`usual` means aligned rows and at most 64 heads of 128. Others would spill large tiles."""
    if not usual:
        return FEW if tokens <= 16 and not invariant else NARROW
    if invariant:
        return INVARIANT
    return FEW if tokens <= 16 else SOME if tokens <= 128 else MANY if tokens <= 1024 else HUGE


def for_operands(tile: Tile, dtype: torch.dtype) -> Tile:
    """Tiles are for int8. bf16 keeps their bytes, and e4m3 needs registers for a block's sums."""
    if dtype == torch.float8_e4m3fn:
        return tile._replace(block_k=BLOCK, registers=None)
    return tile._replace(block_k=tile.block_k // dtype.itemsize)


def k_parts(tiles: PrologTiles, tokens: int, hidden: int, gpu: Gpu, *, invariant: bool) -> int:
    """As many as fill the GPU once, or, for batch invariance, as many whatever the batch."""
    filling = max(gpu.num_sms // -(-tokens // tiles.key.tokens), 2)
    wanted = tiles.max_parts if invariant else min(filling, tiles.max_parts)
    return max(min(wanted, hidden // tiles.key.block_k), 1)
