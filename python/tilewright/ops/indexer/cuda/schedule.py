"""How the CUDA back end divides a prolog among the SMs: the plan that a time model likes best.

The first kernel projects x on some of the SMs. Meanwhile the second kernel's early blocks make
queries on the others. Its late blocks finish the keys, and then make queries too.
csrc/indexer/cuda/prolog/schedule.cuh says how those are dealt.

Times are in microseconds from the end of the kernel ahead, and were fitted on an H200.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ops.indexer.layout import K_STEP

_M_TILE = 64  # the most tokens in one MMA
_CONSUMERS = 2  # in a block
_SLICES = 3  # of 64 columns
_SUM_ROWS = 104  # tokens times parts, that a consumer finishes at a time
_STARTED = 3.5  # when the early blocks begin to multiply
_MAX_TRIED = 16  # divisions, which keeps a choice to a millisecond


class Work(NamedTuple):
    tokens: int
    hidden: int
    rank: int  # in bytes
    heads: int
    is_scaled: bool = False  # in blocks, which is slower

    @property
    def runs(self) -> int:
        return _ceil_div(self.hidden, K_STEP)

    @property
    def m_tiles(self) -> int:
        return _ceil_div(self.tokens, _M_TILE)

    def even_rows(self, most: int) -> int:
        """The tokens in each of the fewest tiles of up to `most`."""
        return _ceil_div(self.tokens, _ceil_div(self.tokens, most))


class KeyPlan(NamedTuple):
    blocks: int
    rows: int  # tokens in a tile
    parts: int  # that K is split into
    slices: int  # that the columns are split into


class QueryPlan(NamedTuple):
    blocks: int
    early_blocks: int
    head_start: int  # rounds of units that go by before the late blocks join
    rows: int  # tokens in an M tile
    double_units: int  # of two M tiles
    pipelines: int  # 2 if each consumer has its own


class Plan(NamedTuple):
    keys: KeyPlan
    queries: QueryPlan


class _Division(NamedTuple):
    """All of a plan but the dealing of the queries."""

    rough_time: float  # if they could be dealt evenly
    keys: KeyPlan
    early: int
    late: int
    finished: float  # when the late blocks are done with the keys
    traffic: float  # what the first kernel's loads and parts cost everyone


def choose(work: Work, num_sms: int, *, invariant: bool) -> Plan:
    likeliest = sorted(_divisions(work, num_sms, invariant=invariant))[:_MAX_TRIED]
    return min(timed for division in likeliest for timed in _deals(work, division))[1]


def candidates(work: Work, num_sms: int, *, invariant: bool) -> Iterator[Plan]:
    """The best plan of each division: all that a call might get, for tests to run."""
    for division in _divisions(work, num_sms, invariant=invariant):
        yield min(_deals(work, division))[1]


def _divisions(work: Work, num_sms: int, *, invariant: bool) -> Iterator[_Division]:
    queries = work.m_tiles * work.heads * _unit_times(work)[1] / 2
    for keys in _key_plans(work, num_sms, invariant=invariant):
        projected, free = _project_time(work, keys), num_sms - keys.blocks
        traffic = work.tokens * keys.parts * 1.4e-4
        if work.is_scaled:
            traffic = 4.4 * traffic + keys.blocks * min(work.tokens, 1024) * 1.1e-4
        # The late blocks take over the first kernel's SMs, or wait on others.
        choices = {(free, keys.blocks, projected + 2.4)}
        for rows in (_SUM_ROWS // 3, _SUM_ROWS):
            late = _ceil_div(work.tokens, _CONSUMERS * min(rows // keys.parts or 1, _M_TILE))
            if late < free:
                choices.add((free - late, late, projected + 0.8))
        for early, late, start in choices:
            finished = start + _finish_time(work, keys, late)
            even = (queries + early * _STARTED + late * finished) / (early + late) + 2.3
            yield _Division(max(finished, even) + traffic, keys, early, late, finished, traffic)


def _key_plans(work: Work, num_sms: int, *, invariant: bool) -> Iterator[KeyPlan]:
    """One part gives the same bits as a part for each run."""
    splits = {_ceil_div(work.runs, runs) for runs in range(1, work.runs + 1)}
    divisions = [(parts, 1) for parts in ({1, work.runs} if invariant else splits)]
    # Beside scaled queries, slices gain nothing over a free choice of parts, and may lose a fifth.
    if invariant or not work.is_scaled:
        divisions.append((1, _SLICES))
    for rows in {work.even_rows(most) for most in (_M_TILE // 2, _M_TILE, _CONSUMERS * _M_TILE)}:
        for parts, slices in divisions:
            units = _ceil_div(work.tokens, rows) * parts * slices
            if parts * slices == 1 or units <= max(num_sms, work.runs):
                for waves in {_ceil_div(units, most or 1) for most in (num_sms, num_sms // 2)}:
                    yield KeyPlan(_ceil_div(units, waves), rows, parts, slices)


def _project_time(work: Work, keys: KeyPlan) -> float:
    units = _ceil_div(work.tokens, keys.rows) * keys.parts * keys.slices
    m_tiles = _ceil_div(keys.rows, _M_TILE)
    multiplied = 0.25 + 0.88 * m_tiles if keys.slices == 1 else 0.2 + 0.31 * m_tiles
    run = max(multiplied, keys.blocks * keys.rows * 512 / keys.slices / 2.6e6)
    unit = _ceil_div(work.runs, keys.parts) * run + 0.016 * keys.rows / keys.slices
    return 1.2 + _ceil_div(units, keys.blocks) * unit


def _finish_time(work: Work, keys: KeyPlan, blocks: int) -> float:
    share = _ceil_div(work.tokens, _CONSUMERS * blocks)
    batches = _ceil_div(share, min(_SUM_ROWS // keys.parts, _M_TILE))
    return 2.7 * batches + share * (0.017 + 0.023 * keys.parts)


def _unit_times(work: Work) -> tuple[float, float]:
    """Of a single query unit and of a double one."""
    steps = _ceil_div(work.rank, 128)
    if work.is_scaled:
        return 0.5 + steps * 0.275, 0.8 + steps * 0.51
    return 0.5 + steps * (0.2 + 0.0009 * work.even_rows(_M_TILE)), 0.8 + steps * 0.365


def _deals(work: Work, division: _Division) -> Iterator[tuple[float, Plan]]:
    """Plans, each after its time."""
    singles, pairs = work.m_tiles * work.heads, work.m_tiles // 2 * work.heads
    early = min(division.early, singles)
    blocks, joined = early + division.late, division.finished + (1.5 if work.is_scaled else 1)
    single, double = _unit_times(work)

    def count(block: int, head_start: int, units: int) -> int:
        """How many of the first `units` go to `block`."""
        first = min(units, head_start * early)
        before = _ceil_div(first - block, early) if block < early else 0
        return before + _ceil_div(units - first - block, blocks)

    def end(block: int, head_start: int, doubles: int) -> float:
        large = count(block, head_start, doubles)
        small = count(block, head_start, singles - doubles) - large
        if not large + small:
            return division.finished
        start = _STARTED if block < early else joined
        # Consumers that scale their sums work side by side, so an odd unit is slower.
        tail = 0.9 + 1.3 * ((large + small) % 2) if work.is_scaled else 1.2 if small else 2.3
        return start + large * double + small * single + tail

    lag = joined - _STARTED
    head_starts = {int(lag / unit) + more for unit in (single, double) for more in (0, 1)}
    for head_start in head_starts if early else [0]:
        rounds = count(0, head_start, pairs)
        for whole in range(max(rounds - 2, 0), rounds + 1):
            doubles = min(whole * blocks - min(whole, head_start) * division.late, pairs)
            time = max(end(block, head_start, doubles) for block in (0, early))
            pipelines, units = 1, count(0, head_start, singles - doubles)
            if work.is_scaled and units > 1:
                pipelines = 2  # as one consumer cannot keep the tensor cores busy
                time = max(time, division.finished + units - 3)  # to catch up on head weights
            rows = work.even_rows(_M_TILE)
            queries = QueryPlan(blocks, early, head_start, rows, doubles, pipelines)
            # Of equal plans, the one that leaves its keys more slack wins.
            yield time + division.traffic + 0.01 * joined, Plan(division.keys, queries)


def _ceil_div(value: int, step: int) -> int:
    return -(-value // step)
