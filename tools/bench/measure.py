"""Checks each contender on one case, then times them in turn."""

import copy
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import tilewright
from kernels.workload import Step, Workload
from tools.bench import rivals
from tools.bench.floor import Floor
from tools.bench.results import Figure, Row, finite
from tools.bench.timing import Run, python_microseconds, time_runs

# A graph holds steps on this much data: far more than the L2, which would hide some writes.
_BYTES_PER_GRAPH = 1 << 29
_MOST_STEPS_PER_GRAPH = 32
_FLOOR_US_PER_GRAPH = 2000  # longer graphs add nothing but waiting

# A tolerance fits our roundings. Others round elsewhere, and to disqualify one would flatter us.
_OTHERS_SLACK = 4

_OURS, _PLAIN = "tilewright", "PyTorch"


@dataclass(frozen=True, kw_only=True)
class Options:
    device: torch.device
    backend: str | None
    floor: Floor
    rounds: int
    plain: bool
    rivals: Sequence[str]


@torch.no_grad()
def measure(case: str, workload: Workload, options: Options) -> Row:
    torch.manual_seed(0)
    floor_us = options.floor.microseconds(workload)
    first, *rest = [workload.inputs() for _ in range(_sets(workload, floor_us, options.device))]
    oracle = workload.expected or (lambda inputs: workload.plain(inputs)())
    expected = oracle(copy.deepcopy(first))

    def checked(set_up: rivals.SetUp) -> tuple[Sequence[Step], float]:
        """Steps may write to their inputs, so the one that is checked gets a copy."""
        steps = set_up([copy.deepcopy(first), *rest])
        return steps, workload.error(steps[0](), expected)

    def ours(sets: Sequence[Any]) -> list[Step]:
        return [workload.ours(tilewright, inputs, options.backend) for inputs in sets]

    steps, error = checked(ours)
    runs, errors, failures = {_OURS: Run(steps, options.device)}, {_OURS: error}, {}
    for name, set_up in _others(case, workload, options).items():
        try:
            steps, errors[name] = checked(set_up)
            if errors[name] <= _OTHERS_SLACK * workload.tolerance:
                runs[name] = Run(steps, options.device)
            else:
                failures[name] = f"wrong, with an error of {errors[name]:.1e}"
        except Exception as failure:
            failures[name] = textwrap.shorten(f"{type(failure).__name__}: {failure}", 200)

    timings = time_runs(list(runs.values()), options.device, options.rounds)
    figures = {
        name: Figure(*timing, error=finite(errors[name]))
        for name, timing in zip(runs, timings, strict=True)
    }
    our_figure, plain_figure = figures.pop(_OURS), figures.pop(_PLAIN, None)
    python_us = None
    if our_figure.in_graph:
        calls = count_calls(workload, first, options.backend)
        python_us = python_microseconds(runs[_OURS].steps[0], calls, our_figure.us)
    contest = rivals.contest_of(case)
    return Row(
        case=case,
        op=contest.op if contest else None,
        floor_us=floor_us,
        ours=our_figure,
        right=error <= workload.tolerance,
        python_us=python_us,
        plain=plain_figure,
        rivals=figures,
        failures=failures,
    )


def count_calls(workload: Workload, inputs: Any, backend: str | None) -> int:
    """How many of our functions one step calls."""
    spy = mock.Mock(wraps=tilewright)
    step = workload.ours(spy, inputs, backend)
    in_set_up = len(spy.method_calls)
    step()
    calls = len(spy.method_calls) - in_set_up
    spy.reset_mock()  # or its reference cycles would hold on to the inputs
    return max(1, calls)


def _sets(workload: Workload, floor_us: float, device: torch.device) -> int:
    """How many sets of inputs a contender's steps take turns on."""
    if device.type == "cpu":
        return 1
    enough = _BYTES_PER_GRAPH / max(workload.bytes_moved, 1), _FLOOR_US_PER_GRAPH / max(floor_us, 1)
    return min(_MOST_STEPS_PER_GRAPH, 1 + int(min(enough)))


def _others(case: str, workload: Workload, options: Options) -> Mapping[str, rivals.SetUp]:
    others = rivals.entrants(case, options.rivals)
    if options.plain:
        others[_PLAIN] = lambda sets: [workload.plain(inputs) for inputs in sets]
    return others
