"""Checks each contender on one case, then times them in turn."""

import copy
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest import mock

import torch

import tilewright
from kernels.workload import Outputs, Step, Workload
from tilewright._runtime import modes
from tools.bench import rivals
from tools.bench.floor import Floor
from tools.bench.results import Figure, Row, finite
from tools.bench.timing import Run, python_microseconds, time_runs

# A graph holds steps on this much data: far more than the L2, which would hide some writes.
_BYTES_PER_GRAPH = 1 << 29
_MAX_STEPS_PER_GRAPH, _MAX_STEPS_IN_A_SWEEP = 32, 8
_FLOOR_US_PER_GRAPH = 2000  # longer graphs add nothing but waiting
_MAX_BYTES_OF_INPUTS = 8 << 30  # a rival may lay out as much again

# A check copies the inputs for each contender, and the oracle widens them to fp64.
_MAX_BYTES_CHECKED_IN_A_SWEEP = 1 << 29

# A tolerance fits our roundings. Others round elsewhere, and to disqualify one would flatter us.
_OTHERS_SLACK = 4

_OURS, _INVARIANT, _PLAIN = "tilewright", "tilewright, batch invariant", "PyTorch"


@dataclass(frozen=True, kw_only=True)
class Options:
    device: torch.device
    backend: str | None
    floor: Floor
    rounds: int
    plain: bool
    rivals: Sequence[str]
    invariant: bool
    sweep: bool


@torch.no_grad()
def measure(case: str, workload: Workload, options: Options) -> Row:
    torch.manual_seed(0)
    floor_us = options.floor.microseconds(workload)
    sets = [workload.inputs() for _ in range(_sets(workload, floor_us, options))]
    checked = not options.sweep or _size(workload) <= _MAX_BYTES_CHECKED_IN_A_SWEEP
    oracle = workload.expected or (lambda inputs: workload.plain(inputs)())
    expected = oracle(copy.deepcopy(sets[0])) if checked else None

    def enter(set_up: rivals.SetUp) -> tuple[Sequence[Step], float]:
        """Steps may write to their inputs, so the one that is checked gets a copy."""
        if expected is None:
            return set_up(sets), 0.0
        steps = set_up([copy.deepcopy(sets[0]), *sets[1:]])
        return steps, workload.error(steps[0](), expected)

    runs, errors, failures = {}, {}, {}
    for name, set_up in _ours(workload, options).items():
        steps, errors[name] = enter(set_up)
        runs[name] = Run(steps, options.device)
    right = all(error <= workload.tolerance for error in errors.values())
    for name, set_up in _others(case, workload, options).items():
        try:
            steps, errors[name] = enter(set_up)
            if errors[name] <= _OTHERS_SLACK * workload.tolerance:
                runs[name] = Run(steps, options.device)
            else:
                failures[name] = f"wrong, with an error of {errors[name]:.1e}"
        except Exception as failure:
            failures[name] = textwrap.shorten(f"{type(failure).__name__}: {failure}", 200)

    timings = time_runs(list(runs.values()), options.device, options.rounds)
    figures = {
        name: Figure(*timing, error=finite(errors[name]) if checked else None)
        for name, timing in zip(runs, timings, strict=True)
    }
    our_figure, plain_figure = figures.pop(_OURS), figures.pop(_PLAIN, None)
    invariant_figure, python_us = figures.pop(_INVARIANT, None), None
    if our_figure.in_graph and not options.sweep:
        calls = count_calls(workload, sets[0], options.backend)
        python_us = python_microseconds(runs[_OURS].steps[0], calls, our_figure.us)
    contest = rivals.contest_of(case)
    return Row(
        case=case,
        op=contest.op if contest else None,
        floor_us=floor_us,
        ours=our_figure,
        right=right,
        python_us=python_us,
        plain=plain_figure,
        rivals=figures,
        failures=failures,
        checked=checked,
        invariant=invariant_figure,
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


def _size(workload: Workload) -> float:
    return max(workload.bytes_moved, workload.bytes_held, 1)


def _sets(workload: Workload, floor_us: float, options: Options) -> int:
    """How many sets of inputs a contender's steps take turns on."""
    if options.device.type == "cpu":
        return 1
    enough = _BYTES_PER_GRAPH / max(workload.bytes_moved, 1), _FLOOR_US_PER_GRAPH / max(floor_us, 1)
    most = _MAX_STEPS_IN_A_SWEEP if options.sweep else _MAX_STEPS_PER_GRAPH
    fit = max(1, int(_MAX_BYTES_OF_INPUTS / _size(workload)))
    return min(most, fit, 1 + int(min(enough)))


def _ours(workload: Workload, options: Options) -> Mapping[str, rivals.SetUp]:
    def usual(sets: Sequence[Any]) -> list[Step]:
        return [workload.ours(tilewright, inputs, options.backend) for inputs in sets]

    def invariant(sets: Sequence[Any]) -> list[Step]:
        return [partial(_in_invariant_mode, step) for step in usual(sets)]

    return {_OURS: usual, _INVARIANT: invariant} if options.invariant else {_OURS: usual}


def _in_invariant_mode(step: Step) -> Outputs:
    """Around each call, since steps that are in no graph read the mode in every turn."""
    before = modes.batch_invariant
    tilewright.set_batch_invariant(True)
    try:
        return step()
    finally:
        tilewright.set_batch_invariant(before)


def _others(case: str, workload: Workload, options: Options) -> Mapping[str, rivals.SetUp]:
    others = rivals.entrants(case, options.rivals)
    if options.plain:
        others[_PLAIN] = lambda sets: [workload.plain(inputs) for inputs in sets]
    return others
