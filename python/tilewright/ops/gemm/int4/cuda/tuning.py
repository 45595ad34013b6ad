"""The ways for the kernels to serve a problem, and a model of their time, fitted to an H200."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright.ops.gemm.cuda.candidates import resident_clusters
from tilewright.ops.gemm.int4.layout import STEP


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
    _Tile(64, 128, 2, 430, 430, 2520),
    _Tile(128, 128, 1, 628, 628, 4130),
)
_PERSISTENT_TILES = (
    _Tile(64, 128, 1, 430, 430, 1200),
    _Tile(128, 128, 1, 640, 640, 1500),
    _Tile(128, 256, 1, 1220, 1220, 2010),
)
_MAX_COLUMNS_WITH_RUNS = 128
_MAX_SPLITS = 8
_COLUMNS_THAT_FILL_A_GPU, _MIN_INVARIANT_STEPS = 16384, 8
# Nanoseconds:
_PART_OF_A_SPLIT, _END_OF_A_RUN, _PERSISTENT_START, _STREAM_K = 174, 200, 500, 14600
# A kernel that is this short leaves room for all of the next to start, if it can. Any other gains
# more if no SM can take more than its share of the blocks.
_SHORT = 12000


def candidates(m: int, n: int, k: int, num_sms: int, splits: int | None = None) -> Iterator[Choice]:
    """With `splits`, only those that cut K into so many runs, and add each in the same order."""
    steps = -(-k // STEP)
    for tile in _SPLIT_TILES[splits is not None :]:  # the smallest has an order of its own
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
            yield whole._replace(
                streams=True, nanoseconds=_PERSISTENT_START + waves * each + _STREAM_K
            )


def invariant_splits(n: int, k: int) -> int:
    """The runs of K in batch-invariant mode, whatever M is."""
    return max(
        min(-(-_COLUMNS_THAT_FILL_A_GPU // n), k // STEP // _MIN_INVARIANT_STEPS, _MAX_SPLITS), 1
    )


def fastest(choices: list[Choice]) -> Choice:
    return min(choices, key=lambda choice: choice.nanoseconds)


def _count(tile: _Tile, m: int, n: int) -> int:
    return -(-m // tile.tokens) * -(-n // tile.columns)


def _split(tile: _Tile, tiles: int, steps: int, splits: int, num_sms: int) -> Choice:
    blocks = -(-tiles * splits // num_sms)  # of the busiest SM
    blocks += _clusters(splits, blocks, num_sms) < tiles
    step = max(blocks * tile.step, tile.lone_step)
    time = -(-steps // splits) * step + -(-blocks // tile.room) * tile.ends
    time += splits * _PART_OF_A_SPLIT
    room = tile.room if time < _SHORT and 2 * blocks <= tile.room else min(blocks, tile.room)
    return Choice(tile.tokens, tile.columns, splits, room, nanoseconds=time)


def _clusters(splits: int, blocks_per_sm: int, num_sms: int) -> int:
    """How many fit. Blocks of one cluster may share an SM."""
    shared = math.gcd(splits, blocks_per_sm)
    return resident_clusters(splits // shared, num_sms) * blocks_per_sm // shared
