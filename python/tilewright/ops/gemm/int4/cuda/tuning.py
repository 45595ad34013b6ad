"""The ways for the kernels to serve a problem, and a model of their time, fitted to an H200."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tilewright.ops.gemm.cuda.candidates import resident_clusters
from tilewright.ops.gemm.int4.layout import STEP
from tilewright.ops.gemm.two_launches import rows_in_whole_waves


class Choice(NamedTuple):
    tokens: int
    columns: int
    splits: int = 1  # of K, among the blocks of a cluster
    blocks_per_sm: int = 1  # which share its shared memory
    is_persistent: bool = False
    streams: bool = False  # stream-K
    runs: int = 1  # of K, that each block adds up apart
    nanoseconds: float = 0  # an estimate, good only for comparing the choices for one problem


class _Tile(NamedTuple):
    tokens: int
    columns: int
    room: int  # the most blocks on an SM
    step: float  # the SM's nanoseconds for a step of one block
    lone_step: float  # the same, if no other block fills its waits
    ends: float  # a block's start and epilogue


# As in csrc/gemm/cuda/int4/launchers.cuh.
_SPLIT_TILES = (
    _Tile(8, 64, 4, 153, 274, 1460),
    _Tile(16, 64, 4, 163, 226, 1800),
    _Tile(32, 64, 4, 189, 260, 1930),
    _Tile(64, 64, 3, 231, 335, 3290),
    _Tile(64, 128, 2, 430, 430, 2900),
    _Tile(128, 128, 1, 628, 628, 4130),
)
_PERSISTENT_TILES = (
    _Tile(64, 128, 1, 415, 415, 1700),
    _Tile(128, 128, 1, 625, 625, 1800),
    _Tile(128, 256, 1, 1220, 1220, 2010),
)
_MAX_COLUMNS_WITH_RUNS = 128
_MAX_SPLITS = 8
_WIDEST_OF_INVARIANT_SPLITS, _MIN_INVARIANT_STEPS = {4: 4224, 2: 16896}, 6
# Nanoseconds:
_PART_OF_A_SPLIT, _END_OF_A_RUN, _PERSISTENT_START = 174, 200, 500
_STREAM_K, _STREAM_K_OF_AN_OUTPUT = 4000, 0.32
_SECOND_LAUNCH = 4000
# Factors. Even a few large clusters put two blocks on some SM, and each waits for all its SMs.
_CROWDING, _COST_OF_LATER_CLUSTERS = 1.25, 1.08
# A kernel that is this short leaves room for all of the next to start, if it can. Any other gains
# more if no SM can take more than its share of the blocks.
_SHORT = 12000


def candidates(m: int, n: int, k: int, num_sms: int, splits: int | None = None) -> Iterator[Choice]:
    """With `splits`, only those that cut K into so many runs, which all give the same bits."""
    steps = -(-k // STEP)
    for tile in _SPLIT_TILES:
        for count in [splits] if splits else range(1, max(min(steps, _MAX_SPLITS), 1) + 1):
            yield _split(tile, _count(tile, m, n), steps, count, num_sms)

    runs = splits or 1
    for tile in _PERSISTENT_TILES:
        if runs > 1 and tile.columns > _MAX_COLUMNS_WITH_RUNS:
            continue
        waves = _count(tile, m, n) / num_sms
        each = steps * tile.step + tile.ends + (runs - 1) * _END_OF_A_RUN
        whole = Choice(tile.tokens, tile.columns, is_persistent=True, runs=runs)
        yield whole._replace(nanoseconds=_PERSISTENT_START + math.ceil(waves) * each)
        if splits is None and waves > 1:
            meeting = _STREAM_K + tile.tokens * tile.columns * _STREAM_K_OF_AN_OUTPUT
            yield whole._replace(
                streams=True, nanoseconds=_PERSISTENT_START + waves * each + meeting
            )


def invariant_splits(n: int, k: int) -> int:
    """The runs of K in batch-invariant mode, whatever M is. Powers of two pack the SMs best."""
    most = k // STEP // _MIN_INVARIANT_STEPS
    widths = _WIDEST_OF_INVARIANT_SPLITS.items()
    return max((splits for splits, widest in widths if n <= widest and splits <= most), default=1)


def fastest(choices: list[Choice]) -> Choice:
    return min(choices, key=lambda choice: choice.nanoseconds)


def rows_of_first_launch(
    m: int, n: int, num_sms: int, choices_for: Callable[[int], list[Choice]]
) -> int:
    """All of them, unless those of a thin last wave do better apart."""

    def nanoseconds(rows: int) -> float:
        rest = _SECOND_LAUNCH + fastest(choices_for(m - rows)).nanoseconds if rows < m else 0
        return fastest(choices_for(rows)).nanoseconds + rest

    in_whole_waves = (
        rows_in_whole_waves(m, n, (tile.tokens, tile.columns), num_sms)
        for tile in _PERSISTENT_TILES
    )
    return min([m, *(rows for rows in in_whole_waves if 0 < rows < m)], key=nanoseconds)


def _count(tile: _Tile, m: int, n: int) -> int:
    return -(-m // tile.tokens) * -(-n // tile.columns)


def _split(tile: _Tile, tiles: int, steps: int, splits: int, num_sms: int) -> Choice:
    blocks = -(-tiles * splits // num_sms)  # of the busiest SM
    spare = splits > 1 and blocks > 1  # clusters that share SMs seldom find the very last places
    blocks += _clusters(splits, blocks, tile.room, num_sms) < tiles + spare
    waves = -(-blocks // tile.room)
    step = max(blocks * tile.step, waves * tile.lone_step)
    if splits > 2 and tile.room > 1:
        step = max(step, _CROWDING * tile.step)
    if splits > 1 and waves > 1:
        step *= _COST_OF_LATER_CLUSTERS
    time = -(-steps // splits) * step + waves * (tile.ends + splits * _PART_OF_A_SPLIT)
    room = tile.room if time < _SHORT and 2 * blocks <= tile.room else min(blocks, tile.room)
    return Choice(tile.tokens, tile.columns, splits, room, nanoseconds=time)


def _clusters(splits: int, blocks_per_sm: int, room: int, num_sms: int) -> int:
    """How many fit. Blocks of one cluster may share an SM, if it has room."""
    shared = math.gcd(splits, blocks_per_sm) if room > 1 else 1
    return resident_clusters(splits // shared, num_sms) * blocks_per_sm // shared
