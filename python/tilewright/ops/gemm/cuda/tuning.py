"""Chooses among the prebuilt CUDA kernels, by a table of measurements or a model of time."""

import functools
import json
import math
from pathlib import Path
from typing import NamedTuple

from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.cuda.candidates import Choice, resident_clusters
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.kernels import FP8, TYPES
from tilewright.ops.gemm.cuda.problem import Problem

# For each GPU, the problems on which //tools:tune found a faster choice than the model's.
TABLE = Path(__file__).with_name("table.json")

# The model is fitted to an H200, and takes memory's rate and the SMs from the device. A step is 128
# bytes of K, and takes as long in any type.
# Rates per nanosecond:
_OUTPUTS_PER_STEP_OF_AN_SM = 46
_WEIGHT_BYTES_INTO_AN_SM = 60.4  # that it asks for itself, and that no other has brought to the L2
_BYTES_INTO_A_SWAP_AB_BLOCK, _WEIGHT_BYTES_INTO_A_SWAP_AB_BLOCK = 82.5, 41.5
_L2_BYTES_FOR_LONE_BLOCKS, _L2_BYTES_FOR_CLUSTERS = 5470, 8230
# Nanoseconds:
_START, _START_OF_A_SWAP_AB_KERNEL = 1520, 1120
_START_OF_A_CLUSTER = {1: 0, 2: 542, 4: 630}  # by its blocks, or more
_START_OF_A_DEEP_PIPELINE = 600
_START_OF_SHORT_JOBS = 1000  # in the overlap kernel, with the last epilogue
_SHORTEST_STEP, _SHORTEST_SWAP_AB_STEP = 87.5, 81.3
_SHORTEST_TURN_OF_THE_PIPELINE = 1520  # in which a stage is asked for, lands and is used
_ROW_FROM_THE_L2 = 0.0543  # for its energy, which a long kernel pays for with a slower clock
_FP8_COLUMN_OF_A_LONE_WARPGROUP = 1.84  # which has no other to hide its additions behind
_FP8_ROW_OF_A_SWAP_AB_BLOCK = 2.69
_SHORTEST_SCALED_STEP = 104  # with block scales, of a tile's first 64 rows
_SCALED_STEP_OF_MORE_ROWS, _RUN_OF_SCALES = 140, 2.15  # for each 64
_SCALED_COLUMN_OF_A_LONE_WARPGROUP = 1.93
_EPILOGUE, _EPILOGUE_OF_A_COLUMN = 979, 1.78
_HIDDEN_EPILOGUE = 80  # behind the next tile's MMAs
_PART_OF_A_SPLIT, _END_OF_A_RUN = 296, 330
_LATER_SWAP_AB_WAVE = 2200  # if an SM has room for one block alone
_OUTPUT_THROUGH_SHARED_MEMORY = 1.21  # as those of a swap_ab kernel go
_SCALED_OUTPUT_THROUGH_SHARED_MEMORY = 1.4
_SCATTERED_OUTPUT = 0.002  # written value by value
# Factors:
_COST_OF_ASKING_TWICE = 1.36  # to memory, when several clusters ask for the same weights
_COST_OF_TOKENS = 0.0908  # to memory's stream, when the blocks read the smaller operand from the L2
_COST_OF_UNSHARED_ROWS = 0.577  # in a cluster: the L2 merges some plain reads, and no multicasts
_COST_OF_TWO_M_BLOCKS = 1.04  # against one of twice the width
_COST_OF_A_DEEP_PIPELINE = 0.965  # of the kernels that hide their epilogue, unless transposed
_COST_OF_COLD_SCALES = 0.8  # on top, to an overlap tile that is the first to read its rows' scales
_COST_OF_SHARING_AN_SM = 0.7  # to full swap_ab blocks, which hide each other's scaling
_POWER_OF_IDLENESS = 0.121  # tensor cores that are busy for a share s of the time cost s ** this

# Roughly as `Tile` and `SchedulePlanner`, in csrc, lay out the work:
_ROWS_IN_SHARED_MEMORY, _MAX_STAGES = 1800, 16
_BAND_ROWS, _SQUARE_SIDE = 2048, 4
_STEPS_OF_A_TURN = 4  # in the overlap kernel, where a job of fewer is short


class _Cost(NamedTuple):
    start: float  # the time that nothing hides
    working: float  # the time that the SMs work
    token_bytes: float  # that they read of the smaller operand


def nanoseconds(choice: Choice, gpu: Gpu) -> float:
    """An estimate, good only for comparing ways to serve one call."""
    p = choice.problem
    cost = (_swap_ab if choice.kernel.schedule == "swap_ab" else _tiled)(choice, gpu.num_sms)
    read: float = p.batches * (p.m + p.n) * p.k * TYPES[p.a.type]
    written = p.batches * p.m * p.n * TYPES[p.out.type]
    clusters_down, clusters_across = choice.tiling.clusters(p)
    if (clusters_across if p.m > p.n else clusters_down) > 1:  # the weights are the larger operand
        read *= _COST_OF_ASKING_TWICE
    streaming = (read + written + cost.token_bytes * _COST_OF_TOKENS) / gpu.memory_bytes
    time = cost.start + _slowest(cost.working, streaming)
    return time if _writes_lines(choice) else time + p.batches * p.m * p.n * _SCATTERED_OUTPUT


def _swap_ab(choice: Choice, num_sms: int) -> _Cost:
    p, (tile_rows, columns, *_) = choice.problem, choice.tiling
    tiles, rows = p.batches * math.prod(choice.tiling.clusters(p)), min(tile_rows, p.m)
    waves = math.ceil(tiles / resident_clusters(choice.splits, num_sms))  # a split is a cluster
    steps = waves * -(-choice.steps // choice.splits)
    step = _slowest(
        (rows + columns) * 128 / _BYTES_INTO_A_SWAP_AB_BLOCK,
        columns * 128 / _WEIGHT_BYTES_INTO_A_SWAP_AB_BLOCK,
        _SHORTEST_SWAP_AB_STEP + tile_rows * _FP8_ROW_OF_A_SWAP_AB_BLOCK * (p.a.type in FP8),
    )
    output = (
        _SCALED_OUTPUT_THROUGH_SHARED_MEMORY
        if p.has_block_scales
        else _OUTPUT_THROUGH_SHARED_MEMORY
    )
    staging = rows * columns * output / choice.splits
    start = _START_OF_A_SWAP_AB_KERNEL + _PART_OF_A_SPLIT * choice.splits
    if tile_rows > 64:
        start += (waves - 1) * _LATER_SWAP_AB_WAVE
    elif p.has_block_scales and rows > 32 and waves > 1:
        step *= _COST_OF_SHARING_AN_SM
    blocks = min(tiles * choice.splits, num_sms)
    return _Cost(start, steps * step + waves * staging, blocks * steps * rows * 128)


def _tiled(choice: Choice, num_sms: int) -> _Cost:
    p, (rows, columns, down, across) = choice.problem, choice.tiling
    work_tiles = p.batches * math.prod(choice.tiling.clusters(p)) * choice.splits
    room = resident_clusters(down * across, num_sms)
    is_even = choice.split_mode == "stream_k"
    waves = work_tiles / room if is_even else math.ceil(work_tiles / room)
    blocks = (room if is_even else min(work_tiles, room)) * down * across
    steps = waves * -(-choice.steps // choice.splits)

    a_rows, b_rows = min(rows, p.m), min(columns, p.n)
    own_rows = a_rows / across, b_rows / down
    weight_rows, token_rows = own_rows if p.m > p.n else reversed(own_rows)
    stages = min((_ROWS_IN_SHARED_MEMORY - min(rows, 128)) // (rows + columns), _MAX_STAGES)
    outputs = rows * _paid_columns(columns, p)
    busy = p.batches * p.m * p.n * choice.splits / (waves * num_sms * outputs)
    mma = outputs / _OUTPUTS_PER_STEP_OF_AN_SM * busy**_POWER_OF_IDLENESS
    step = sum(own_rows) * _ROW_FROM_THE_L2 + _slowest(
        mma * _COST_OF_TWO_M_BLOCKS if rows > 128 else mma,
        _SHORTEST_TURN_OF_THE_PIPELINE / stages,
        weight_rows * 128 / _WEIGHT_BYTES_INTO_AN_SM,
        blocks * _l2_step(choice, waves),
        *_shortest_steps(rows, columns, p),
    )
    if p.has_block_scales:
        step += rows / 64 * columns / math.gcd(columns, BLOCK) * _RUN_OF_SCALES
    epilogue = _EPILOGUE + -(-rows // 128) * columns * _EPILOGUE_OF_A_COLUMN
    epilogue += (choice.runs - 1) * _END_OF_A_RUN
    start: float = _START + _START_OF_A_CLUSTER[min(down * across, 4)]
    if choice.kernel.schedule in ("overlap", "pingpong"):  # only the last epilogue shows
        is_short = choice.kernel.schedule == "overlap" and choice.steps < _STEPS_OF_A_TURN
        start += _START_OF_SHORT_JOBS if is_short else epilogue + _START_OF_A_DEEP_PIPELINE
        epilogue = _HIDDEN_EPILOGUE
        step *= 1 if p.is_transposed else _COST_OF_A_DEEP_PIPELINE
        if p.has_block_scales and not is_short:  # short jobs prefetch them
            step *= 1 + _COST_OF_COLD_SCALES / -(-p.n // columns)
    return _Cost(start, steps * step + waves * epilogue, blocks * steps * token_rows * 128)


def _shortest_steps(rows: int, columns: int, p: Problem) -> tuple[float, float]:
    """As a tile's rows allow, and as its columns do."""
    lone_columns = columns * (rows == 64 and p.a.type in FP8)
    if not p.has_block_scales:
        return _SHORTEST_STEP, lone_columns * _FP8_COLUMN_OF_A_LONE_WARPGROUP
    of_rows = _SHORTEST_SCALED_STEP + (rows // 64 - 1) * _SCALED_STEP_OF_MORE_ROWS
    return of_rows, lone_columns * _SCALED_COLUMN_OF_A_LONE_WARPGROUP


def _l2_step(choice: Choice, waves: float) -> float:
    """The L2's time for one block's step. The lone blocks in a group of SMs read as one."""
    p, (rows, columns, down, across) = choice.problem, choice.tiling
    a_rows, b_rows = min(rows, p.m), min(columns, p.n)
    if down * across == 1:
        group = _SQUARE_SIDE**2
        in_squares = choice.kernel.schedule == "persistent" and choice.splits == 1 and waves <= 1
        in_squares |= choice.kernel.schedule == "overlap"  # it measures as if it were
        high = min(-(-p.m // rows), _SQUARE_SIDE if in_squares else _BAND_ROWS // rows, group)
        return (a_rows * high / group + b_rows / high) * 128 / _L2_BYTES_FOR_LONE_BLOCKS
    a_share, b_share = (1 / n if n > 1 else _COST_OF_UNSHARED_ROWS for n in (across, down))
    return (a_rows * a_share + b_rows * b_share) * 128 / _L2_BYTES_FOR_CLUSTERS


def _paid_columns(columns: int, p: Problem) -> float:
    """Integers have only every other width, and a narrow MMA waits for its 64 rows of a."""
    return max(columns + columns % 16 * (p.accumulator == "i32"), (64 + columns) / 2)


def _slowest(*times: float) -> float:
    """Of things that overlap. Those that take nearly as long get in each other's way."""
    return float(sum(time**6 for time in times) ** (1 / 6))


def _writes_lines(choice: Choice) -> bool:
    """A TMA store buffer can turn whole vectors of 16-bit results on their way out."""
    p = choice.problem
    has_buffer = choice.kernel.schedule != "swap_ab" and choice.split_mode != "parallel"
    in_vectors = TYPES[p.out.type] == 2 and p.m % 8 == 0 and p.out.transposed().has_vector_rows
    return p.out.column_stride == 1 or (has_buffer and in_vectors)


def fastest(choices: list[Choice], gpu: Gpu) -> Choice:
    return min(choices, key=lambda choice: nanoseconds(choice, gpu))


def best(choices: list[Choice], problem: Problem, gpu: Gpu) -> Choice:
    if measured := read_table().get(gpu.name, {}).get(key_of(problem)):
        choices = [c for c in choices if c.label == measured and _writes_lines(c)] or choices
    return fastest(choices, gpu)


def key_of(p: Problem) -> str:
    """Row counts up to the same multiple of 16 share an entry."""
    return (
        f"{p.a.type}{'_blocks' * p.has_block_scales} {p.batches}x{-(-p.m // 16) * 16}x{p.n}x{p.k}"
    )


@functools.cache
def read_table() -> dict[str, dict[str, str]]:
    return json.loads(TABLE.read_text())
