"""How the CUDA back end divides a prolog among the SMs: the plan that a time model likes best.

The first kernel projects x on some of the SMs, while the second makes queries on the others, and
then on all. csrc/indexer/cuda/schedule.cuh says how it deals its units. Times are microseconds.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.indexer._layout import DEPTH_STEP

_SLAB = 64  # the most tokens in one product


class Work(NamedTuple):
    tokens: int
    hidden: int
    rank: int
    heads: int

    @property
    def runs(self) -> int:
        return _ceil_div(self.hidden, DEPTH_STEP)

    def even_rows(self, most: int) -> int:
        """The tokens in each of the fewest tiles of up to `most`."""
        return _ceil_div(self.tokens, _ceil_div(self.tokens, most))


class KeyPlan(NamedTuple):
    blocks: int
    rows: int  # tokens in a tile
    parts: int  # that the depth is split into


class QueryPlan(NamedTuple):
    blocks: int
    early_blocks: int  # that run beside the first kernel
    head_start: int  # rounds of units that go by before the others join
    rows: int  # tokens in a slab
    double_units: int  # of two slabs


class Plan(NamedTuple):
    keys: KeyPlan
    queries: QueryPlan


def choose(work: Work, processors: int, *, invariant: bool) -> Plan:
    return min(candidates(work, processors, invariant=invariant))[1]


def candidates(work: Work, processors: int, *, invariant: bool) -> Iterator[tuple[float, Plan]]:
    for keys in _key_plans(work, processors, invariant=invariant):
        projected = _project_time(work, keys)
        share = _ceil_div(work.tokens, processors)
        finish = 1.5 + 0.5 * _ceil_div(share * keys.parts, 32) + 0.1 * share
        traffic = work.tokens * keys.parts * 768 / 8e6
        for encoded, queries in _query_plans(work, processors, keys.blocks, projected):
            yield max(encoded, projected + finish) + 0.05 * projected / work.runs + traffic, Plan(keys, queries)


def _key_plans(work: Work, processors: int, *, invariant: bool) -> Iterator[KeyPlan]:
    """One part gives the same bits as a part for each run."""
    splits = {_ceil_div(work.runs, runs) for runs in range(1, work.runs + 1)}
    for rows in {work.even_rows(_SLAB), work.even_rows(2 * _SLAB)}:
        for parts in {1, work.runs} if invariant else splits:
            units = _ceil_div(work.tokens, rows) * parts
            if parts > 1 and units > 4 * max(processors, work.runs):
                continue
            for waves in {_ceil_div(units, most) for most in (processors, processors // 2 or 1)}:
                yield KeyPlan(_ceil_div(units, waves), rows, parts)


def _project_time(work: Work, keys: KeyPlan) -> float:
    waves = _ceil_div(_ceil_div(work.tokens, keys.rows) * keys.parts, keys.blocks)
    run = max(2.0 if keys.rows > _SLAB else 1.1, keys.blocks * keys.rows * 512 / 2.6e6)
    return 1.0 + waves * (_ceil_div(work.runs, keys.parts) * run + keys.rows * 0.013)


def _query_plans(
    work: Work, processors: int, key_blocks: int, projected: float
) -> Iterator[tuple[float, QueryPlan]]:
    rows, early = work.even_rows(_SLAB), processors - key_blocks
    slabs = _ceil_div(work.tokens, rows)
    singles, pairs = slabs * work.heads, slabs // 2 * work.heads
    steps = _ceil_div(work.rank, 128)
    single, double = 0.4 + steps * (rows + 128) * 0.0013, 0.6 + steps * 0.39

    def dealt(rounds: int, head_start: int, block: int = 0) -> int:
        return min(rounds, head_start) * early + max(rounds - head_start, 0) * processors

    def count(units: int, head_start: int, block: int) -> int:
        """How many of the first `units` go to `block`."""
        first = min(units, head_start * early)
        before = _ceil_div(first - block, early) if block < early else 0
        return before + _ceil_div(units - first - block, processors)

    def end(block: int, head_start: int, doubles: int) -> float:
        large = count(doubles, head_start, block)
        small = count(singles - doubles, head_start, block) - large
        if not large + small:
            return 0
        start = 2.0 if block < early else projected + 1.5
        return start + large * double + small * single + (2.0 if small else 3.8)

    lag = int(projected / (double if pairs else single))
    for head_start in {lag, lag + 1, int(projected / single) + 1} if early else {0}:
        rounds = count(pairs, head_start, 0)
        options = {min(dealt(max(rounds - fewer, 0), head_start), pairs) for fewer in range(3)}
        for doubles in options:
            units = singles - doubles
            blocks = processors if units > head_start * early else early
            blocks = min(blocks, units + work.tokens) if units <= early else blocks
            time = max(end(block, head_start, doubles) for block in (0, early))
            yield time, QueryPlan(blocks, min(early, blocks), head_start, rows, doubles)


def _ceil_div(value: int, step: int) -> int:
    return -(-value // step)
