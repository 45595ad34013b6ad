"""The ways for the kernels to serve a problem, and a model of their time, fitted to an H200."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright._runtime import modes
from tilewright.ops.gemm.cuda.candidates import resident_clusters
from tilewright.ops.gemm.int4.layout import STEP


class Choice(NamedTuple):
    tokens: int
    columns: int
    splits: int = 1  # of K, among the blocks of a cluster
    blocks_per_sm: int = 1  # which share its shared memory
    is_persistent: bool = False
    streams: bool = False  # stream-K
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
_PERSISTENT_TILE = _Tile(128, 256, 1, 1220, 1220, 2010)
_MAX_SPLITS = 8
# Nanoseconds:
_PART_OF_A_SPLIT, _STREAM_K = 174, 14600
# A kernel that is this short leaves room for all of the next to start, if it can. Any other gains
# more if no SM can take more than its share of the blocks.
_SHORT = 12000


def candidates(m: int, n: int, k: int, num_sms: int) -> Iterator[Choice]:
    """With no split or stream-K, all tiles but the smallest add in the same order."""
    steps = -(-k // STEP)
    most_splits = 1 if modes.batch_invariant else max(min(steps, _MAX_SPLITS), 1)
    for tile in _SPLIT_TILES[modes.batch_invariant :]:
        for splits in range(1, most_splits + 1):
            yield _split(tile, _count(tile, m, n), steps, splits, num_sms)

    tile = _PERSISTENT_TILE
    waves, each = _count(tile, m, n) / num_sms, steps * tile.step + tile.ends
    whole = Choice(
        tile.tokens, tile.columns, is_persistent=True, nanoseconds=math.ceil(waves) * each
    )
    yield whole
    if not modes.batch_invariant and waves > 1:
        yield whole._replace(streams=True, nanoseconds=waves * each + _STREAM_K)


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
