"""How the CUDA kernel's work is cut into tiles, clusters and blocks."""

from typing import NamedTuple


class Work(NamedTuple):
    """What one launch has to do. A stage that it skips has a `depth` or `columns` of 0."""

    tokens: int
    adapters: int
    depth: int
    columns: int
    rank: int
    slices: int


class Schedule(NamedTuple):
    tile_tokens: int
    cluster: int  # blocks that split a tile's depth
    blocks_per_tile: int  # whole clusters, which split its columns
    prefetch_bytes: int
    ahead: int = 0


def choose(work: Work, *, vectorised: bool, processors: int, batch_invariant: bool) -> Schedule:
    tile_tokens = 64 if vectorised and work.tokens >= 32 * work.adapters else 16
    tiles = max(min(work.tokens, work.adapters), work.tokens // tile_tokens)
    blocks = max(processors * (2 if tile_tokens == 64 else 1) // tiles, 1)
    cluster = 8 if batch_invariant else min(max(1 << (blocks.bit_length() - 1), 2), 16)
    if not work.depth:
        cluster = 1
    replicas = min(max(blocks // cluster, 1), 64 // cluster) if work.columns else 1
    return Schedule(tile_tokens, cluster, cluster * replicas, 100_000)
