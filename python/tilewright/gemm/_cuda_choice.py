"""Chooses among the prebuilt CUDA kernels, by a table of measurements or a model of time."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilewright._runtime import modes
from tilewright.gemm._cuda_kernels import PREBUILT, TYPES, Kernel
from tilewright.gemm._cuda_problem import Problem

# For each GPU, the problems on which //tools:tune found a faster choice than the model's.
TABLE = Path(__file__).with_name("_cuda_table.json")

_CLUSTER_SPLITS = range(1, 9)
_FEWEST_STEPS_OF_A_PART = 4

# Rates per nanosecond: an H100's memory, and an SM's as measured on an H200. A step is 128 bytes of
# K, and takes as long in any type.
_MEMORY_BYTES = 3000
_BYTES_INTO_AN_SM = 88
_BYTES_INTO_A_SKINNY_BLOCK = 60
_OUTPUTS_PER_STEP_OF_AN_SM = 47
# Nanoseconds.
_START_OF_A_WAVE = 1500
_PART_OF_A_SPLIT = 150
_SHORTEST_STEP = 200
_ROW_OF_ZEROS = 5  # which the copy engine fills in past the edge, on top of a row's usual time
_OUTPUT_THROUGH_SHARED_MEMORY = 0.35  # as those of a skinny kernel go
_SCATTERED_OUTPUT = 0.002  # written value by value
# Where memory sets the pace, the kernel with more time to spare keeps it busier.
_WEIGHT_OF_THE_FASTER_SIDE = 0.15


class Choice(NamedTuple):
    kernel: Kernel
    problem: Problem  # which may be the transposed one
    splits: int = 1
    split_mode: str = "serial"

    @property
    def steps(self) -> int:
        return -(-self.problem.k // self.kernel.tile[2])

    @property
    def label(self) -> str:
        return f"{self.kernel.name}{' transposed' * self.problem.is_transposed} / {self.splits}"


def candidates(problem: Problem) -> Iterator[Choice]:
    """Every way for a prebuilt tensor-core kernel to serve the problem.

    Without a split, all add a value's products in the same order, and so give the same bits.
    """
    if not problem.suits_tensor_cores:
        return
    if modes.batch_invariant and not problem.a.has_vector_rows:
        return  # whether columns start on 16 bytes depends on M
    for side in (problem, problem.transposed()):
        for kernel in PREBUILT:
            if kernel.operands != side.operands or kernel.schedule == "simt":
                continue
            choice = Choice(kernel, side)
            yield choice
            if kernel.schedule == "skinny" and not modes.batch_invariant:
                most = choice.steps // _FEWEST_STEPS_OF_A_PART
                yield from (choice._replace(splits=n) for n in _CLUSTER_SPLITS if 1 < n <= most)


def nanoseconds(choice: Choice, processors: int) -> float:
    """An estimate, good only for comparing the choices for one problem."""
    kernel, p = choice.kernel, choice.problem
    (rows, columns, _), (down, across) = kernel.tile, kernel.cluster
    clusters = p.batches * -(-p.m // (rows * down)) * -(-p.n // (columns * across))
    waves = -(-clusters * down * across * choice.splits // processors)
    step_bytes = (rows + columns) * 128
    if kernel.schedule == "skinny":
        loading = step_bytes / _BYTES_INTO_A_SKINNY_BLOCK
        staging = min(rows, p.m) * columns * _OUTPUT_THROUGH_SHARED_MEMORY
    else:
        zeros = max(rows - p.m / down, 0) + max(columns - p.n / across, 0)
        loading, staging = step_bytes / _BYTES_INTO_AN_SM + _ROW_OF_ZEROS * zeros, 0
    step = max(rows * columns / _OUTPUTS_PER_STEP_OF_AN_SM, loading, _SHORTEST_STEP)
    working = waves * (_START_OF_A_WAVE + -(-choice.steps // choice.splits) * step + staging)
    moved = (p.m + p.n) * p.k * TYPES[p.a.type] + p.m * p.n * TYPES[p.out.type]
    faster, slower = sorted((working, p.batches * moved / _MEMORY_BYTES))
    time = slower + _WEIGHT_OF_THE_FASTER_SIDE * faster + _PART_OF_A_SPLIT * choice.splits
    return time if p.out.column_stride == 1 else time + p.batches * p.m * p.n * _SCATTERED_OUTPUT


def fastest(choices: list[Choice], processors: int) -> Choice:
    return min(choices, key=lambda choice: nanoseconds(choice, processors))


def best(choices: list[Choice], problem: Problem, gpu: str, processors: int) -> Choice:
    measured = read_table().get(gpu, {}).get(key_of(problem))
    return next((c for c in choices if c.label == measured), None) or fastest(choices, processors)


def key_of(p: Problem) -> str:
    """Row counts up to the same power of two share an entry."""
    return f"{p.a.type} {p.batches}x{1 << (p.m - 1).bit_length()}x{p.n}x{p.k}"


@functools.cache
def read_table() -> dict[str, dict[str, str]]:
    return json.loads(TABLE.read_text())
