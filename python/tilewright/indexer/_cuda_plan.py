"""How the CUDA back end divides a prolog among the SMs: the plan that a time model likes best.

csrc/indexer/cuda/schedule.cuh says what the units are, and how they are dealt.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.indexer._layout import DEPTH_STEP, head_columns

_SLAB = 64  # tokens in one product
_FINISHED_ROWS = 8  # the most that a block of the second kernel takes


class Work(NamedTuple):
    tokens: int
    hidden: int
    rank: int
    heads: int

    @property
    def runs(self) -> int:
        return _ceil_div(self.hidden, DEPTH_STEP)


class Plan(NamedTuple):
    blocks: int
    cluster: int  # blocks that share their loads of a tile of tokens
    key_rows: int  # tokens in a key unit
    parts: int  # that the depth of x is split into
    query_rows: int  # tokens in a query unit
    head_start: int  # rounds of query units that go by during one key unit
    prefetchers: int  # blocks that ask the L2 for the weights
    finished_rows: int  # tokens in a block of the second kernel
    knob: int = 4096


def choose(work: Work, processors: int, *, invariant: bool) -> Plan:
    return min(candidates(work, processors, invariant=invariant))[1]


def candidates(work: Work, processors: int, *, invariant: bool) -> Iterator[tuple[float, Plan]]:
    """Plans and their microseconds. One part gives the same bits as a part for each run."""
    splits = {_ceil_div(work.runs, runs) for runs in range(1, work.runs + 1)}
    heights = {_ceil_div(work.tokens, _ceil_div(work.tokens, most)) for most in (_SLAB, 2 * _SLAB)}
    for parts in {1, work.runs} if invariant else splits:
        for key_rows in heights:
            for query_rows in heights:
                yield _deal(work, processors, key_rows, parts, query_rows)


def _deal(work: Work, processors: int, key_rows: int, parts: int, query_rows: int, cluster: int = 0) -> tuple[float, Plan]:
    cluster = cluster or (2 if query_rows > _SLAB // 2 else 1)
    key_units = _ceil_div(work.tokens, key_rows) * parts
    query_units = _ceil_div(work.tokens, query_rows) * _ceil_div(work.heads, cluster)
    clusters = min(processors // cluster, _ceil_div(key_units, cluster) + query_units)
    key_rounds, extra_keys = divmod(key_units, clusters * cluster)
    early = clusters - _ceil_div(extra_keys, cluster)

    key_step = max(0.22 * _ceil_div(key_rows, _SLAB), (key_rows + 128 + head_columns(work.heads)) * 0.0015)
    key_time = _ceil_div(work.runs, parts) * 4 * key_step + 0.5 + key_rows * 0.012
    query_time = (work.rank / 128 + 1) * (query_rows + 128) * 0.00145
    tail = 1.0 * _ceil_div(query_rows, _SLAB)

    def span(head_start: int) -> float:
        late_units = max(query_units - head_start * early, 0)
        rounds, rest = divmod(late_units, clusters)
        early_rounds = head_start + rounds + (rest > 0) if late_units else _ceil_div(query_units, early)
        late_rounds = rounds + (rest > early)
        ends = [early_rounds * query_time + tail] if early else []
        if extra_keys:
            ends.append(key_time + late_rounds * query_time + tail * (late_rounds > 0))
        return key_rounds * key_time + max(ends)

    fewest = int(key_time / query_time)
    head_start = min(fewest, fewest + 1, key=span)
    finish = work.tokens * parts * 768 / 4e6
    rows = min(_ceil_div(work.tokens, 32), _FINISHED_ROWS)
    blocks = clusters * cluster
    plan = Plan(blocks, cluster, key_rows, parts, query_rows, head_start, min(blocks, 24) if blocks < 110 else blocks, rows)
    return span(head_start) + finish, plan


def _ceil_div(value: int, step: int) -> int:
    return -(-value // step)
