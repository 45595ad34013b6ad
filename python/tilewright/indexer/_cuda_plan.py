"""How the CUDA back end divides a prolog among the SMs: the plan that a time model likes best.

The first kernel projects x on some of the SMs. Meanwhile the second kernel's early blocks make
queries on the others. Its late blocks finish the keys, and then make queries too.
csrc/indexer/cuda/schedule.cuh says how those are dealt.

Times are in microseconds from the end of the kernel ahead, and were fitted on an H200.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.indexer._layout import DEPTH_STEP

_SLAB = 64  # the most tokens in one product
_TEAMS = 2  # in a block
_SLICES = 3  # of 64 columns
_SUM_ROWS = 104  # tokens times parts, that a team finishes at a time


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
    slices: int  # that the columns are split into


class QueryPlan(NamedTuple):
    blocks: int
    early_blocks: int
    head_start: int  # rounds of units that go by before the late blocks join
    rows: int  # tokens in a slab
    double_units: int  # of two slabs


class Plan(NamedTuple):
    keys: KeyPlan
    queries: QueryPlan


def choose(work: Work, processors: int, *, invariant: bool) -> Plan:
    return min(candidates(work, processors, invariant=invariant))[1]


def candidates(work: Work, processors: int, *, invariant: bool) -> Iterator[tuple[float, Plan]]:
    """Plans, each after its time."""
    for keys in _key_plans(work, processors, invariant=invariant):
        projected, free = _project_time(work, keys), processors - keys.blocks
        traffic = work.tokens * keys.parts * 1.5e-4
        # The late blocks take over the first kernel's SMs, or wait on others.
        choices = [(free, keys.blocks, projected + 2.0)]
        for rows in (_SUM_ROWS // 3, _SUM_ROWS):
            late = _ceil_div(work.tokens, _TEAMS * min(rows // keys.parts or 1, _SLAB))
            if late < free:
                choices.append((free - late, late, projected + 0.7))
        for early, late, start in choices:
            joined = start + _finish_time(work, keys, late)
            for time, queries in _query_plans(work, early, late, joined):
                yield time + traffic + 0.01 * joined, Plan(keys, queries)


def _key_plans(work: Work, processors: int, *, invariant: bool) -> Iterator[KeyPlan]:
    """One part gives the same bits as a part for each run."""
    splits = {_ceil_div(work.runs, runs) for runs in range(1, work.runs + 1)}
    divisions = [(parts, 1) for parts in ({1, work.runs} if invariant else splits)]
    for rows in {work.even_rows(most) for most in (_SLAB // 2, _SLAB, _TEAMS * _SLAB)}:
        for parts, slices in [*divisions, (1, _SLICES)]:
            units = _ceil_div(work.tokens, rows) * parts * slices
            if parts * slices == 1 or units <= max(processors, work.runs):
                for waves in {_ceil_div(units, most or 1) for most in (processors, processors // 2)}:
                    yield KeyPlan(_ceil_div(units, waves), rows, parts, slices)


def _project_time(work: Work, keys: KeyPlan) -> float:
    units = _ceil_div(work.tokens, keys.rows) * keys.parts * keys.slices
    slabs = _ceil_div(keys.rows, _SLAB)
    multiplied = (0.3 + 0.8 * slabs) if keys.slices == 1 else (0.35 + 0.25 * slabs)
    run = max(multiplied, keys.blocks * keys.rows * 512 / keys.slices / 2.6e6)
    unit = _ceil_div(work.runs, keys.parts) * run + 0.014 * keys.rows / keys.slices
    return 1.2 + _ceil_div(units, keys.blocks) * unit


def _finish_time(work: Work, keys: KeyPlan, blocks: int) -> float:
    share = _ceil_div(work.tokens, _TEAMS * blocks)
    batches = _ceil_div(share, min(_SUM_ROWS // keys.parts, _SLAB))
    return 2.8 * batches + 0.02 * share * keys.parts


def _query_plans(
    work: Work, early: int, late: int, joined: float
) -> Iterator[tuple[float, QueryPlan]]:
    """The late blocks are ready for queries when they have `joined`."""
    rows = work.even_rows(_SLAB)
    slabs, steps = _ceil_div(work.tokens, rows), _ceil_div(work.rank, 128)
    singles, pairs = slabs * work.heads, slabs // 2 * work.heads
    early = min(early, singles)
    blocks, started = early + late, 3.3
    single, double = 0.5 + steps * (0.16 + 0.0012 * rows), 0.6 + steps * 0.365

    def count(block: int, head_start: int, units: int) -> int:
        """How many of the first `units` go to `block`."""
        first = min(units, head_start * early)
        before = _ceil_div(first - block, early) if block < early else 0
        return before + _ceil_div(units - first - block, blocks)

    def end(block: int, head_start: int, doubles: int) -> float:
        large = count(block, head_start, doubles)
        small = count(block, head_start, singles - doubles) - large
        start = started if block < early else joined + (large + small > 0)
        return start + large * double + small * single + (1.2 if small else 2.2 if large else 0)

    lag = max(joined + 1 - started, 0)
    head_starts = {int(lag / unit) + more for unit in (single, double) for more in (0, 1)}
    for head_start in head_starts if early else [0]:
        rounds = count(0, head_start, pairs)
        for whole in range(max(rounds - 2, 0), rounds + 1):
            doubles = min(min(whole, head_start) * early + max(whole - head_start, 0) * blocks, pairs)
            time = max(end(block, head_start, doubles) for block in (0, early))
            yield time, QueryPlan(blocks, early, head_start, rows, doubles)


def _ceil_div(value: int, step: int) -> int:
    return -(-value // step)
