"""What a benchmark case is made of.

Each family's `kernels/<op>/cases.py` names its cases, and `python -m tools.bench` finds them there:

    def _square(size: int, device: torch.device) -> Workload:
        def inputs():
            return [torch.randn(size, size, dtype=torch.bfloat16, device=device) for _ in "ab"]

        return Workload(
            bytes_moved=3 * 2 * size**2,
            flops=2 * size**3,
            inputs=inputs,
            ours=lambda tilewright, ab, backend: partial(tilewright.gemm, *ab, backend=backend),
            plain=lambda ab: partial(torch.matmul, *ab),
            tolerance=5e-3,
        )

    BENCHMARKS = {"square_4096": partial(_square, 4096)}

A case may be several calls, such as the four projections of one layer. The product arrives as an
argument, so that nothing under `kernels/` imports it.

For `--sweep`, `kernels/<op>/sweep.py` has a `SWEEP` of the same form, named by `point`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor]

# Runs a case once and returns what it wrote, in place or not. All of it is timed, and may be
# captured in a CUDA graph, so it does nothing else: no copy, no concatenation, no plan.
Step = Callable[[], Outputs]


def relative_error(got: Outputs, expected: Outputs) -> float:
    """The largest |got - expected| / |expected| among the outputs, in L2 norms. NaN stays NaN."""
    if isinstance(got, Tensor) and isinstance(expected, Tensor):
        wide = expected.double()
        miss = torch.linalg.vector_norm(got.double() - wide)
        return float(miss / torch.linalg.vector_norm(wide).clamp_min(1e-300))
    errors = [relative_error(*pair) for pair in zip(got, expected, strict=True)]
    return float(torch.tensor(errors).max())


@dataclass(frozen=True, kw_only=True)
class Workload:
    """One case on one device. Making it allocates nothing large: `inputs` does that."""

    bytes_moved: float
    """The least traffic to and from memory that one step needs."""

    flops: float
    """Two for each multiply-add that one step needs."""

    inputs: Callable[[], Any]
    """Makes a fresh set of inputs, in memory of its own: anything that `copy.deepcopy` takes."""

    ours: Callable[[ModuleType, Any, str | None], Step]
    """Takes the `tilewright` module, a set of inputs and a back end. Does the set-up that is not
    timed, such as updating a plan, and returns the step through the public API."""

    plain: Callable[[Any], Step]
    """Takes a set of inputs and returns the same step as one would write it in PyTorch."""

    tolerance: float
    """The largest `error` of a right result."""

    expected: Callable[[Any], Outputs] | None = None
    """The oracle: the right outputs of one step on a set of inputs, which it may overwrite.
    Without one, `plain` is believed."""

    error: Callable[[Outputs, Outputs], float] = relative_error
    """How far what a step returned is from what was expected."""

    dtype: torch.dtype = torch.bfloat16
    """The type of the operands that `flops` counts, which sets the peak rate."""

    bytes_held: float = 0
    """The memory of one set of inputs, where that may be far more than `bytes_moved`."""


Benchmarks = dict[str, Callable[[torch.device], Workload]]


# From one token of a decode to a long prefill. The odd counts fill no tile.
TOKENS = (1, 7, 33, 128, 512, 2049, 8191, 32768)


def point(series: str, tokens: int) -> str:
    """The name of a sweep's case. The cases of a series differ in their tokens alone."""
    return f"{series}/t{tokens}"


def series_and_count(name: str) -> tuple[str, int]:
    """The inverse of `point`."""
    series, _, tokens = name.rpartition("/t")
    return series, int(tokens)
