"""Which CUDA kernels serve a call, and how their work is cut into clusters and blocks."""

from typing import NamedTuple


class Work(NamedTuple):
    """What a call has to do. A stage that it skips has a `depth` or `columns` of 0."""

    tokens: int
    adapters: int
    depth: int
    columns: int
    rank: int
    slices: int


class Decode(NamedTuple):
    cluster: int  # blocks that split a tile's depth
    blocks_per_tile: int  # whole clusters, which split its columns
    prefetch_bytes: int


class Prefill(NamedTuple):
    cluster: int  # blocks that split a tile's depth
    spans_per_block: int


def is_prefill(work: Work) -> bool:
    return work.tokens >= 1024


def choose(work: Work, *, vectorised: bool, processors: int, batch_invariant: bool) -> Decode | Prefill:
    if vectorised and is_prefill(work) and not batch_invariant:
        return Prefill(4, 2)
    tiles = max(min(work.tokens, work.adapters), work.tokens // 16, 1)
    blocks = max(processors // tiles, 1)
    cluster = 8 if batch_invariant else min(max(1 << (blocks.bit_length() - 1), 2), 16)
    if not work.depth:
        cluster = 1
    replicas = min(max(blocks // cluster, 1), 32 // cluster) if work.columns else 1
    return Decode(cluster, cluster * replicas, 30_000 if tiles == 1 else 0)
