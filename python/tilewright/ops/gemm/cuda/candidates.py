"""The ways in which the prebuilt CUDA kernels can serve a problem."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from tilewright._runtime import modes
from tilewright.ops.gemm.cuda.kernels import FP8, PREBUILT, TYPES, Kernel
from tilewright.ops.gemm.cuda.problem import Problem

_MAX_SPLITS, _MIN_STEPS_OF_A_PART = 8, 4
_INVARIANT_SPLITS, _SMS_OF_A_HOPPER = (2, 3, 4, 6), 132
_TURN = 4  # the steps that an overlap kernel takes at least
# A cluster lies within one group of SMs, so those of more than two blocks leave some SMs unused.
_SHARE_OF_SMS_IN_CLUSTERS_OF = {3: 0.89, 4: 0.91, 5: 0.84, 6: 0.78, 7: 0.8, 8: 0.91}

PERSISTENT_ROWS = (64, 128, 192, 256)
PERSISTENT_CLUSTERS = ((1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4))
_MAX_WAVES_OF_LARGE_CLUSTERS = 2
_WIDTHS_OF_A_KIND = 8


class Tiling(NamedTuple):
    """A block's rows and columns, and the blocks of a cluster along each."""

    rows: int
    columns: int
    down: int
    across: int

    def clusters(self, problem: Problem) -> tuple[int, int]:
        """How many cover one matrix of the result, along each side."""
        rows, columns = self.rows * self.down, self.columns * self.across
        return -(-problem.m // rows), -(-problem.n // columns)


class Choice(NamedTuple):
    kernel: Kernel
    problem: Problem  # which may be the transposed one
    splits: int = 1
    split_mode: str = "serial"
    own_tiling: Tiling | None = None  # a persistent kernel takes one at run time
    runs: int = 1  # of K, that each block adds up apart

    @property
    def tiling(self) -> Tiling:
        return self.own_tiling or Tiling(*self.kernel.tile[:2], *self.kernel.cluster)

    @property
    def cluster(self) -> int:
        """The blocks in one. Those of a swap_ab kernel split K."""
        if self.kernel.schedule == "swap_ab":
            return self.splits
        return self.tiling.down * self.tiling.across

    @property
    def steps(self) -> int:
        return -(-self.problem.k // self.kernel.tile[2])

    @property
    def label(self) -> str:
        side = " transposed" * self.problem.is_transposed
        return f"{self.kernel.name}{side} {'x'.join(map(str, self.tiling))} / {self.splits * self.runs}"


def resident_clusters(blocks: int, num_sms: int) -> int:
    """How many clusters run at once, with one block on each SM."""
    return max(int(num_sms * _SHARE_OF_SMS_IN_CLUSTERS_OF.get(blocks, 1)) // blocks, 1)


def candidates(problem: Problem, num_sms: int, splits: int | None = None) -> Iterator[Choice]:
    """The ways for a prebuilt tensor-core kernel to serve the problem that may be the fastest.

    With `splits`, only those that cut K into so many runs, which all give the same bits.
    """
    if not problem.suits_tensor_cores:
        return
    if modes.batch_invariant and not problem.a.has_vector_rows:
        return  # whether columns start on 16 bytes depends on M
    for side in (problem,) if problem.has_block_scales else (problem, problem.transposed()):
        takes = side.operands, side.has_block_scales
        for kernel in PREBUILT:
            if (kernel.operands, kernel.has_block_scales) == takes and kernel.schedule != "simt":
                yield from _variants(Choice(kernel, side), num_sms, splits)


def invariant_splits(p: Problem) -> int | None:
    """The runs of K in batch-invariant mode, whatever M is. Integers add up exactly in any number.

    They are as many as let the tiles of a few rows fill a whole Hopper, on any device. Each costs
    many rows a little, and fp8 the `overlap` kernel too, which two runs are not worth.
    """
    if p.accumulator == "i32":
        return None
    if not p.b.has_vector_rows:
        return 1
    tiles, steps = -(-p.n // 64), p.k * TYPES[p.b.type] // 128
    fitting = [s for s in _INVARIANT_SPLITS if tiles <= resident_clusters(s, _SMS_OF_A_HOPPER)]
    if p.b.type in FP8 and fitting == [2]:
        return 1
    return max((splits for splits in fitting if 2 * splits**2 <= steps), default=1)


def _variants(choice: Choice, num_sms: int, splits: int | None) -> Iterator[Choice]:
    kernel, p, runs = choice.kernel, choice.problem, splits or 1
    if kernel.schedule == "swap_ab":
        if p.m <= p.n or p.has_block_scales:  # it streams b, the larger operand if it may choose
            most = min(max(choice.steps // _MIN_STEPS_OF_A_PART, 1), _MAX_SPLITS)
            counts = [splits] if splits else range(1, most + 1)
            yield from (choice._replace(splits=count) for count in counts)
    elif kernel.adds_runs != (runs > 1):
        return
    elif kernel.schedule == "persistent":
        yield from (choice._replace(own_tiling=t, runs=runs) for t in _tilings(kernel, p, num_sms))
    elif kernel.schedule != "overlap" or _suits_overlap(choice):
        yield choice


def _suits_overlap(choice: Choice) -> bool:
    p = choice.problem
    has_extras = p.has_c_or_activation or (p.has_bias and p.has_block_scales)
    in_vectors = TYPES[p.out.type] == 2 and p.out.has_vector_rows and p.n % 8 == 0
    return in_vectors and choice.steps >= _TURN and not (has_extras or p.is_transposed)


def persistent_widths(kernel: Kernel, rows: int) -> range:
    """Those for which it has the registers, the widest first."""
    is_fp8, grain = kernel.operands.a in FP8, 16 if kernel.has_block_scales else 8
    if rows > 128:
        return range(0) if kernel.adds_runs else range(128, 63, -grain)
    if kernel.adds_runs:
        return range(128 if is_fp8 else 192, 0, -grain)
    return range(192 if kernel.has_block_scales else 208 if is_fp8 else 256, 0, -grain)


def _tilings(kernel: Kernel, p: Problem, num_sms: int) -> Iterator[Tiling]:
    """For each height and cluster, the narrowest tile for each of the fewest numbers of waves."""
    for rows, (down, across) in itertools.product(PERSISTENT_ROWS, PERSISTENT_CLUSTERS):
        # fp8's warpgroups hide each other's promotion only if they have as many M blocks.
        if rows - 64 >= p.m or (rows == 192 and p.a.type in FP8):
            continue
        high = p.batches * math.ceil(p.m / (rows * down))
        room = resident_clusters(down * across, num_sms)
        narrowest = {}
        for width in persistent_widths(kernel, rows):
            narrowest[math.ceil(high * math.ceil(p.n / (width * across)) / room)] = width
        for waves, width in itertools.islice(narrowest.items(), _WIDTHS_OF_A_KIND):
            if down * across <= 2 or waves <= _MAX_WAVES_OF_LARGE_CLUSTERS:
                yield Tiling(rows, width, down, across)
