"""Chooses among the prebuilt CUDA kernels, by a table of measurements or a model of time."""

import functools
import json
import math
from pathlib import Path

from tilewright.gemm._cuda_candidates import Choice, resident_clusters
from tilewright.gemm._cuda_kernels import FP8, TYPES
from tilewright.gemm._cuda_problem import Problem

# For each GPU, the problems on which //tools:tune found a faster choice than the model's.
TABLE = Path(__file__).with_name("_cuda_table.json")

# The model is fitted to an H200. A step is 128 bytes of K, and takes as long in any type.
# Rates per nanosecond:
_MEMORY_BYTES = 4500
_OUTPUTS_PER_STEP_OF_AN_SM = 46
_BYTES_INTO_AN_SM = 133
_WEIGHT_BYTES_INTO_AN_SM = 54  # that it asks for itself, and that no other has brought to the L2
_BYTES_INTO_A_SKINNY_BLOCK, _WEIGHT_BYTES_INTO_A_SKINNY_BLOCK = 76, 48
# Nanoseconds:
_START, _START_OF_A_SKINNY_KERNEL = 1640, 1410
_START_OF_A_CLUSTER = 460
_SHORTEST_STEP = 95
_ROW_FROM_THE_L2 = 0.08  # for its energy, which a long kernel pays for with a slower clock
_FP8_COLUMN_OF_A_LONE_WARPGROUP = 1.57  # which has no other to hide its additions behind
_FP8_ROW_OF_A_SKINNY_BLOCK = 2.5
_ENDING, _ENDING_OF_A_COLUMN = 830, 1.6
_PART_OF_A_SPLIT = 255
_LATER_SKINNY_WAVE = 2200  # if an SM has room for one block alone
_OUTPUT_THROUGH_SHARED_MEMORY = 0.64  # as those of a skinny kernel go
_SCATTERED_OUTPUT = 0.002  # written value by value
# Factors:
_COST_OF_ASKING_TWICE = 1.47  # to memory, when several clusters ask for the same weights
_COST_OF_TWO_STRIPS = 1.03  # against one of twice the width, which fp8 has no registers for
_POWER_OF_IDLENESS = 0.13  # tensor cores that are busy for a share s of the time cost s ** this


def nanoseconds(choice: Choice, processors: int) -> float:
    """An estimate, good only for comparing the choices for one problem."""
    p, tiling = choice.problem, choice.tiling
    clusters_down, clusters_across = tiling.clusters(p)
    units = p.batches * clusters_down * clusters_across
    if choice.kernel.schedule == "skinny":  # a split's parts make a cluster
        waves = math.ceil(units / resident_clusters(choice.splits, processors))
        start, working = _skinny(choice, waves)
    else:
        load = units * choice.splits / resident_clusters(tiling.down * tiling.across, processors)
        is_even = choice.split_mode == "stream_k"
        start, working = _tiled(choice, load if is_even else math.ceil(load), processors)

    moved = p.batches * ((p.m + p.n) * p.k * TYPES[p.a.type] + p.m * p.n * TYPES[p.out.type])
    if (clusters_across if p.m > p.n else clusters_down) > 1:  # the weights are the larger operand
        moved = int(moved * _COST_OF_ASKING_TWICE)
    time = start + _slowest(working, moved / _MEMORY_BYTES)
    return time if _writes_lines(choice) else time + p.batches * p.m * p.n * _SCATTERED_OUTPUT


def _skinny(choice: Choice, waves: int) -> tuple[float, float]:
    """The time that nothing hides, and the time that the SMs work."""
    p, (tile_rows, columns, *_) = choice.problem, choice.tiling
    rows = min(tile_rows, p.m)
    step = _slowest(
        (rows + columns) * 128 / _BYTES_INTO_A_SKINNY_BLOCK,
        columns * 128 / _WEIGHT_BYTES_INTO_A_SKINNY_BLOCK,
        _SHORTEST_STEP + tile_rows * _FP8_ROW_OF_A_SKINNY_BLOCK * (p.a.type in FP8),
    )
    staging = rows * columns * _OUTPUT_THROUGH_SHARED_MEMORY / choice.splits
    start = _START_OF_A_SKINNY_KERNEL + _PART_OF_A_SPLIT * choice.splits
    if tile_rows > 64:
        start += (waves - 1) * _LATER_SKINNY_WAVE
    return start, waves * (-(-choice.steps // choice.splits) * step + staging)


def _tiled(choice: Choice, waves: float, processors: int) -> tuple[float, float]:
    p, (rows, columns, down, across) = choice.problem, choice.tiling
    a_rows, b_rows = min(rows, p.m), min(columns, p.n)
    own_a_rows, own_b_rows = a_rows / across, b_rows / down
    outputs = rows * _paid_columns(columns, p)
    busy = p.batches * p.m * p.n * choice.splits / (waves * processors * outputs)
    products = outputs / _OUTPUTS_PER_STEP_OF_AN_SM * busy**_POWER_OF_IDLENESS
    step = (own_a_rows + own_b_rows) * _ROW_FROM_THE_L2 + _slowest(
        products * _COST_OF_TWO_STRIPS if rows > 128 and p.a.type not in FP8 else products,
        (a_rows + b_rows) * 128 / _BYTES_INTO_AN_SM,
        (own_a_rows if p.m > p.n else own_b_rows) * 128 / _WEIGHT_BYTES_INTO_AN_SM,
        columns * _FP8_COLUMN_OF_A_LONE_WARPGROUP if rows == 64 and p.a.type in FP8 else 0,
        _SHORTEST_STEP,
    )
    ending = _ENDING + -(-rows // 128) * columns * _ENDING_OF_A_COLUMN
    start = _START + _START_OF_A_CLUSTER * (down * across > 1)
    return start, waves * (-(-choice.steps // choice.splits) * step + ending)


def _paid_columns(columns: int, p: Problem) -> float:
    """Integers have only every other width, and a narrow product waits for its 64 rows of a."""
    return max(columns + columns % 16 * (p.sums == "i32"), (64 + columns) / 2)


def _slowest(*times: float) -> float:
    """Of things that overlap. Those that take nearly as long get in each other's way."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _writes_lines(choice: Choice) -> bool:
    """An outbox can turn whole vectors of 16-bit results on their way out."""
    p = choice.problem
    has_outbox = choice.kernel.schedule != "skinny" and choice.split_mode != "parallel"
    in_vectors = TYPES[p.out.type] == 2 and p.m % 8 == 0 and p.out.transposed().has_vector_rows
    return p.out.column_stride == 1 or (has_outbox and in_vectors)


def fastest(choices: list[Choice], processors: int) -> Choice:
    return min(choices, key=lambda choice: nanoseconds(choice, processors))


def best(choices: list[Choice], problem: Problem, gpu: str, processors: int) -> Choice:
    if measured := read_table().get(gpu, {}).get(key_of(problem)):
        choices = [c for c in choices if c.label == measured and _writes_lines(c)] or choices
    return fastest(choices, processors)


def key_of(p: Problem) -> str:
    """Row counts up to the same multiple of 16 share an entry."""
    return f"{p.a.type} {p.batches}x{-(-p.m // 16) * 16}x{p.n}x{p.k}"


@functools.cache
def read_table() -> dict[str, dict[str, str]]:
    return json.loads(TABLE.read_text())
