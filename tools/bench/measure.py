"""Checks one case, then times it."""

import copy
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import tilewright
from kernels.workload import Workload
from tools.bench.floor import Floor
from tools.bench.timing import python_microseconds, time_in_turn

# A graph holds steps on this much data: far more than the L2, which would hide some writes.
_BYTES_PER_GRAPH = 1 << 29
_MOST_STEPS_PER_GRAPH = 32


@dataclass(frozen=True)
class Row:
    """Times are per step, but for `python_us`: per call of ours, and only on a GPU."""

    case: str
    floor_us: float
    ours_us: float
    plain_us: float
    python_us: float | None
    ours_in_graph: bool
    plain_in_graph: bool
    error: float
    plain_error: float
    right: bool


@torch.no_grad()
def measure(
    case: str,
    workload: Workload,
    device: torch.device,
    backend: str | None,
    floor: Floor,
    rounds: int,
) -> Row:
    torch.manual_seed(0)
    error, plain_error = _errors(workload, backend)
    on_gpu = device.type != "cpu"
    copies = min(_MOST_STEPS_PER_GRAPH, 1 + int(_BYTES_PER_GRAPH / max(workload.bytes_moved, 1)))
    inputs = [workload.inputs() for _ in range(copies if on_gpu else 1)]
    our_steps = [workload.ours(tilewright, one, backend) for one in inputs]
    plain_steps = [workload.plain(one) for one in inputs]
    ours, plain = time_in_turn([our_steps, plain_steps], device, rounds)
    python_us = None
    if ours.in_graph:
        python_us = python_microseconds(our_steps[0], count_calls(workload, inputs[0], backend))
    return Row(
        case=case,
        floor_us=floor.microseconds(workload),
        ours_us=ours.microseconds,
        plain_us=plain.microseconds,
        python_us=python_us,
        ours_in_graph=ours.in_graph,
        plain_in_graph=plain.in_graph,
        error=error,
        plain_error=plain_error,
        right=error <= workload.tolerance,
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


def _errors(workload: Workload, backend: str | None) -> tuple[float, float]:
    """Ours and plain PyTorch's. Steps may write to their inputs, so each gets a copy."""
    inputs = workload.inputs()
    ours = workload.ours(tilewright, copy.deepcopy(inputs), backend)()
    plain = workload.plain(copy.deepcopy(inputs))()
    expected = workload.expected(inputs) if workload.expected else plain
    return workload.error(ours, expected), workload.error(plain, expected)
