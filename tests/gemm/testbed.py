"""Sweeps of problem sizes that hold any GEMM kernel to exact equality.

A kernel is a `Case`, of which only the types, layouts and options count, and a `GemmConfig`:

    kernel, config = Case(a=FP16, out=FP32, layouts="crrr"), GemmConfig(tile=(128, 64, 32))
    testbed.run(testbed.universal(kernel, config), backend, device)
    testbed.run(testbed.multistage(kernel, config), backend, device)

The data are small integers, so every order of summation gives the sum of the fp64 or int64 oracle,
and rounding that once gives the only right result.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

import tilewright
from kernels.gemm import bounds
from kernels.gemm.cases import Case, make_inputs, small_integers
from tests import harness
from tests.harness import settings
from tilewright import GemmConfig

MODES = ("batched", "serial", "parallel")
COUNTS = (1, 2, 3, 5, 7)

# Stand-ins for what a config leaves to the library.
_USUAL_TILE_BYTES, _USUAL_STAGES = 128, 4
_MAX_CPU_WORK = 24  # steps of 64 x 64 x 64, each of which costs the interpreter milliseconds


class Problem(NamedTuple):
    case: Case
    config: GemmConfig | None
    mode: str = "plain"
    count: int = 1  # of the batch, or of the split

    def __str__(self):
        case = self.case
        mode = self.mode if self.mode == "plain" else f"{self.mode} x {self.count}"
        return (
            f"M {case.m}, N {case.n}, K {case.k}, {mode}, alpha {case.alpha}, beta {case.beta} "
            f"({case}, {self.config})"
        )


def universal(kernel, config=None, *, modes=MODES, alpha=1, beta=2):
    """Each size in each mode at each count. With beta 0 there is no c.

    "batched" keeps the config as it is, and the other modes replace its split.
    """
    align = 1 if _is_simt(config) else 16 // min(_operand_bytes(kernel))
    pipeline_k = _tile_k(kernel, config) * _stages(config)
    sizes = itertools.product(
        (align, 512 - 3 * align),
        (align, 512 - 2 * align),
        (align, pipeline_k - align, 3 * pipeline_k - align),
    )
    problems = []
    for (m, n, k), mode, count in itertools.product(sizes, modes, COUNTS):
        case = replace(kernel, m=m, n=n, k=k, batch=None, alpha=alpha, beta=beta)
        if mode == "batched":
            problems.append(Problem(replace(case, batch=count), config, mode, count))
        else:
            split = replace(config or GemmConfig(), split_k=count, split_k_mode=mode)
            problems.append(Problem(case, split, mode, count))
    return problems


def multistage(kernel, config=None, *, alpha=1):
    """One tile of K, and one instruction more than the pipeline holds."""
    tile_k = _tile_k(kernel, config)
    instruction_k = 1 if _is_simt(config) else 32 // max(_operand_bytes(kernel))
    sizes = itertools.product(
        (16, 528), (16, 528), (tile_k, tile_k * _stages(config) + instruction_k)
    )
    return [
        Problem(replace(kernel, m=m, n=n, k=k, batch=None, alpha=alpha, beta=0), config)
        for m, n, k in sizes
    ]


def affordable(problems, count):
    """All of them on a GPU or under --full-grid, and otherwise `count` of the smaller ones."""
    if harness.ON_GPU or settings.full_grid:
        return problems
    small = [problem for problem in problems if _work(problem) <= _MAX_CPU_WORK]
    axes = {(p.case.m, p.case.n, p.case.k, p.mode, p.count): p for p in small}
    return [axes[key] for key in harness.sample(axes, count)]


def run(problems, backend, device):
    """Reads back once, at the end: a sync is slow on a GPU that many workers share."""
    __tracebackhide__ = True
    assert problems
    verdicts = [_solve(problem, seed, backend, device) for seed, problem in enumerate(problems)]
    failures = [
        f"{problem}: {wrong:.0f} wrong, first at flat index {at:.0f}: got {got}, not {expected}"
        for problem, (wrong, at, got, expected) in zip(
            problems, torch.stack(verdicts).tolist(), strict=True
        )
        if wrong
    ]
    if failures:
        heading = f"{len(failures)} of {len(problems)} problems failed on {backend}:"
        raise AssertionError("\n".join([heading, *failures[:20]]))


def _solve(problem, seed, backend, device):
    """How many elements are wrong, and the place, value and right value of the first."""
    inputs = make_inputs(problem.case, device, seed, small_integers)
    dtype = inputs["out"].dtype
    expected = bounds.rounded(inputs, dtype)
    try:
        got = tilewright.gemm(**inputs, config=problem.config, backend=backend).double()
    except Exception as error:
        raise AssertionError(f"{problem} raised on {backend}: {error}") from error
    wrong = got != expected
    first = wrong.flatten().byte().argmax()
    return torch.stack([wrong.sum(), first, got.take(first), expected.take(first)])


def _operand_bytes(kernel):
    return [dtype.itemsize for dtype in kernel.types[:2]]


def _is_simt(config):
    return config is not None and config.schedule == "simt"


def _tile_k(kernel, config):
    if config is not None and config.tile is not None:
        return config.tile[2]
    return _USUAL_TILE_BYTES // max(_operand_bytes(kernel))


def _stages(config):
    return (config and config.stages) or _USUAL_STAGES


def _work(problem):
    case = problem.case
    tiles = -(-case.m // 64) * -(-case.n // 64) * (case.batch or 1)
    return tiles * -(-case.k // 64)
