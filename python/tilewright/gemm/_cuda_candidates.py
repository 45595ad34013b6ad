"""The ways in which the prebuilt CUDA kernels can serve a problem."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tilewright._runtime import modes
from tilewright.gemm._cuda_kernels import PREBUILT, Kernel
from tilewright.gemm._cuda_problem import Problem

_CLUSTER_SPLITS = range(1, 9)
_FEWEST_STEPS_OF_A_PART = 4


class Tiling(NamedTuple):
    """A block's rows and columns, and the blocks of a cluster along each."""

    rows: int
    columns: int
    down: int
    across: int


class Choice(NamedTuple):
    kernel: Kernel
    problem: Problem  # which may be the transposed one
    splits: int = 1
    split_mode: str = "serial"
    own_tiling: Tiling | None = None  # a linear kernel takes one at run time

    @property
    def tiling(self) -> Tiling:
        return self.own_tiling or Tiling(*self.kernel.tile[:2], *self.kernel.cluster)

    @property
    def steps(self) -> int:
        return -(-self.problem.k // self.kernel.tile[2])

    @property
    def label(self) -> str:
        side = " transposed" * self.problem.is_transposed
        return f"{self.kernel.name}{side} {'x'.join(map(str, self.tiling))} / {self.splits}"


def candidates(problem: Problem) -> Iterator[Choice]:
    """Every way for a prebuilt tensor-core kernel to serve the problem.

    Without a split, all add a value's products in the same order, and so give the same bits.
    """
    if not problem.suits_tensor_cores:
        return
    if modes.batch_invariant and not problem.a.has_vector_rows:
        return  # whether columns start on 16 bytes depends on M
    for side in (problem, problem.transposed()):
        operands = side.operands
        for kernel in PREBUILT:
            if kernel.operands == operands and kernel.schedule != "simt":
                yield from _variants(Choice(kernel, side))


def _variants(choice: Choice) -> Iterator[Choice]:
    schedule, p = choice.kernel.schedule, choice.problem
    if schedule == "linear":
        yield from (choice._replace(own_tiling=tiling) for tiling in linear_tilings(p.n))
    elif schedule != "skinny":
        yield choice
    elif p.m <= p.n:  # it streams b, which must be the larger operand
        most = 1 if modes.batch_invariant else choice.steps // _FEWEST_STEPS_OF_A_PART
        yield from (choice._replace(splits=n) for n in _CLUSTER_SPLITS if n == 1 or n <= most)


def linear_tilings(n: int) -> Iterator[Tiling]:
    """Of the widths that cut `n` columns into as many tiles, only the narrowest."""
    widths = {-(-n // width): width for width in range(256, 0, -16)}.values()
    for rows, columns, pair in itertools.product((64, 128), widths, ((2, 1), (1, 2))):
        yield Tiling(rows, columns, *pair)
