"""Which CUDA kernels serve a call, and how their work is cut into clusters and blocks."""

from typing import NamedTuple

_INVARIANT_CLUSTER = 4
_PREFETCH_BYTES = 50_000  # it helps only the lightest tiles


class Work(NamedTuple):
    """What a call has to do. An expand alone has no `depth`, and a shrink alone 0 `columns`."""

    tokens: int
    adapters: int
    depth: int | None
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
    """Large tiles pay once they would be well filled, and the sooner the larger the weights."""
    return work.tokens * min(max(work.rank, 16), 64) >= 2048 * max(work.adapters, 8)


def choose(
    work: Work, *, vectorised: bool, processors: int, batch_invariant: bool
) -> Decode | Prefill:
    """The order of a token's sums follows from the kind of kernel and the size of a cluster."""
    if vectorised and is_prefill(work) and not batch_invariant:
        return _prefill(work, processors)
    return _decode(work, processors, batch_invariant)


def _prefill(work: Work, processors: int) -> Prefill:
    tiles = max(work.tokens // 128, 1)
    wanted = max(processors // tiles, 2 if tiles < 2 * processors else 1)
    cluster = _power_of_two_below(min(wanted, 8, (work.depth or 0) // 256))
    spans = tiles * work.columns // 128
    return Prefill(cluster, 1 if spans < 5 * processors else 2)


def _decode(work: Work, processors: int, batch_invariant: bool) -> Decode:
    depth = work.depth or 0
    tiles = max(min(work.tokens, work.adapters), work.tokens // 16, 1)
    budget = max(processors // tiles, 1)  # blocks for a tile, at one to an SM
    # A block's eight warps should have 64 columns of a group of ranks each, at the least.
    groups = work.slices * -(-work.rank // (16 if work.rank <= 16 else 32))
    useful = min(depth * groups // 512, 16)
    cluster = _power_of_two_below(min(useful, _INVARIANT_CLUSTER if batch_invariant else budget))
    cluster = 1 if work.depth is None else max(cluster, 2)  # a shrink always reduces
    if work.rank <= 16 and 2 <= budget <= 4 and work.columns >= 3 * depth * work.slices:
        # Narrow rows of B need two blocks to an SM, and only small clusters pack that tightly.
        budget, cluster = 2 * budget, cluster if batch_invariant else min(cluster, 2)
    replicas = min(budget // cluster, -(-work.columns // (1024 * cluster)))
    prefetch = _PREFETCH_BYTES if work.tokens <= work.adapters and work.rank <= 16 else 0
    return Decode(cluster, cluster * max(replicas, 1), prefetch)


def _power_of_two_below(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)
