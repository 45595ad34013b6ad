"""The tiles of the top-k's Triton kernels, worked out for an H100."""

from typing import NamedTuple

from tilewright.ops.indexer.triton.sizes import Gpu


class ScoreTiles(NamedTuple):
    columns: int  # queries times heads
    keys: int  # in a step
    warps: int
    stages: int
    resident: int  # programs that an SM holds at once


# Decode waits for the cache, so it keeps many loads in flight. Prefill takes longer steps.
DECODE = ScoreTiles(columns=128, keys=64, warps=4, stages=7, resident=3)
PREFILL = ScoreTiles(columns=128, keys=128, warps=4, stages=5, resident=2)
MAX_QUERIES = 8  # in a tile
MIN_SPAN, _USUAL_SPAN, _MAX_WAVES = 256, 4096, 16  # spans are a program's keys


def score_tiles(tokens: int, *, usual: bool, invariant: bool) -> ScoreTiles:
    return PREFILL if tokens > 256 and usual and not invariant else DECODE


def key_parts(tiles: ScoreTiles, query_tiles: int, room: int, gpu: Gpu) -> int:
    """Programs for each tile of queries: enough to fill the GPU and to even out long sequences."""
    filling = tiles.resident * gpu.num_sms
    even = min(room // _USUAL_SPAN, _MAX_WAVES * filling // query_tiles)
    return max(min(max(filling // query_tiles, even), room // MIN_SPAN), 1)


class SelectTiles(NamedTuple):
    shortlist: int  # scores that a program holds in registers
    warps: int
    registers: int = 128  # of a thread, so that two programs share an SM at a `top_k` of 2048


def select_tiles(top_k: int) -> SelectTiles:
    """Of unrelated scores, about 1.4 `top_k` pass the bound that 2 `top_k` maxima give."""
    shortlist = min(max(2 << (top_k - 1).bit_length(), 1024), 8192)
    return SelectTiles(shortlist, warps=max(shortlist // 512, 4))
