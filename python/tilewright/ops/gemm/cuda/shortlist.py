"""The few candidates that may be the fastest, found once for row counts that are nearly equal.

To weigh them all takes milliseconds, and an engine's large steps seldom repeat a token count.
"""

import functools
from collections.abc import Callable

from tilewright._runtime import modes
from tilewright.ops.gemm.cuda import tuning
from tilewright.ops.gemm.cuda.candidates import Choice, candidates, persistent_widths
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.problem import Problem
from tilewright.ops.gemm.two_launches import rows_in_whole_waves

Filter = Callable[[Choice, int], bool]  # which also gets the number of SMs

LENGTH = 12
_MAX_EXACT_ROWS = 512
_ROW_BITS, _LEAST_GRAIN = 7, 16  # so rounding adds under 2% beyond 1024 rows
_ROWS_IN_RUNS = 128  # of the highest tile that adds up runs
# A second launch costs the host time, so it must save so many nanoseconds, and such a share.
_LEAST_GAIN, _LEAST_SHARE_GAINED = 2000, 0.03


def shortlist(
    problem: Problem, gpu: Gpu, splits: int | None = None, fits: Filter | None = None
) -> list[Choice]:
    """Of `candidates`, those that `fits` lets through. One needs no cluster, if any does not."""
    if problem.m <= _MAX_EXACT_ROWS:
        return _fitting(problem, gpu, splits, fits)
    sides = problem, problem.transposed()
    best = _best(_rounded(problem), gpu, splits, fits, modes.batch_invariant)
    return [choice._replace(problem=sides[choice.problem.is_transposed]) for choice in best]


def rows_of_first_launch(p: Problem, gpu: Gpu, splits: int) -> int:
    """All of them, unless those of a thin last wave do better apart.

    Only a kernel that adds up runs of K needs this: it has too few widths to even out its waves.
    """

    def fastest(rows: int) -> list[Choice]:
        return _best(_rounded(p._replace(m=rows)), gpu, splits, None, modes.batch_invariant)[:1]

    def nanoseconds(*parts: int) -> float:
        return sum(tuning.nanoseconds(choice, gpu) for rows in parts for choice in fastest(rows))

    if p.batches > 1 or p.m <= _MAX_EXACT_ROWS or not (best := fastest(p.m)):
        return p.m
    if not best[0].kernel.adds_runs:
        return p.m
    largest = _ROWS_IN_RUNS, persistent_widths(best[0].kernel, _ROWS_IN_RUNS)[0]
    rows = rows_in_whole_waves(p.m, p.n, largest, gpu.num_sms)
    if not 0 < rows < p.m:
        return p.m
    whole = nanoseconds(p.m)
    gain = whole - nanoseconds(rows, p.m - rows)
    return rows if gain > max(_LEAST_GAIN, _LEAST_SHARE_GAINED * whole) else p.m


def _fitting(problem: Problem, gpu: Gpu, splits: int | None, fits: Filter | None) -> list[Choice]:
    choices = candidates(problem, gpu.num_sms, splits)
    return [choice for choice in choices if not fits or fits(choice, gpu.num_sms)]


@functools.lru_cache(4096)
def _best(
    problem: Problem, gpu: Gpu, splits: int | None, fits: Filter | None, _is_invariant: bool
) -> list[Choice]:
    choices = _fitting(problem, gpu, splits, fits)
    choices.sort(key=functools.partial(tuning.nanoseconds, gpu=gpu))
    return choices[:LENGTH] + [choice for choice in choices[LENGTH:] if choice.cluster == 1][:1]


def _rounded(problem: Problem) -> Problem:
    """The strides of block scales may follow M, and decide nothing."""
    grain = max(1 << problem.m.bit_length() >> _ROW_BITS, _LEAST_GRAIN)
    scales = tuple(m._replace(row_stride=0, column_stride=0) for m in problem.block_scales)
    return problem._replace(m=-(-problem.m // grain) * grain, block_scales=scales)
