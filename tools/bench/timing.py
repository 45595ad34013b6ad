"""Clocks: of the work on the device, and of the Python that enqueues it."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Steps = Sequence[Callable[[], object]]

_BURSTS = 10
_CALLS_PER_BURST = 100  # too few to fill the driver's queue, which would make the host wait


class Timing(NamedTuple):
    microseconds: float
    in_graph: bool


def time_in_turn(contenders: Sequence[Steps], device: torch.device, rounds: int) -> list[Timing]:
    """Each contender's median time per step. They take turns, so all meet the same clock speeds."""
    clock: Callable[[_Run], float]
    if device.type == "cpu":
        runs, clock = [_Run(steps) for steps in contenders], _host_microseconds
    else:
        runs, clock = [_Run(steps).captured() for steps in contenders], _ColdGpuClock(device)
    times = [[clock(run) / len(run.steps) for run in runs] for _ in range(1 + rounds)]
    medians = map(statistics.median, zip(*times[1:], strict=True))  # the first round warms up
    return [Timing(us, run.graph is not None) for us, run in zip(medians, runs, strict=True)]


def python_microseconds(step: Callable[[], object], calls: int) -> float:
    """The median time to enqueue one of the `calls` calls that `step` makes on a GPU."""
    burst = _Run([step] * max(1, _CALLS_PER_BURST // calls))
    times = []
    for _ in range(1 + _BURSTS):
        times.append(_host_microseconds(burst) / (len(burst.steps) * calls))
        torch.cuda.synchronize()
    return statistics.median(times[1:])


class ModelTiming(NamedTuple):
    ms: float
    logits: torch.Tensor


@torch.no_grad()
def time_model(step: Callable[[], Any], repeats: int, *, warmups: int) -> ModelTiming:
    """Median milliseconds from the call until the device is idle, and the last logits."""
    samples = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        logits = step().logits
        if logits.is_cuda:
            torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return ModelTiming(1e3 * statistics.median(samples[warmups:]), logits)


class _Run:
    """Steps in a row, made from Python until they have been captured."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self.graph is not None:
            self.graph.replay()
            return
        for step in self.steps:
            step()

    def captured(self) -> "_Run":
        """Steps that wait for the GPU cannot be captured, and stay as they are."""
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self()  # compiles, and gives this stream its cuBLAS workspace
            waits = _waits_for_gpu(self.steps[0])
        torch.cuda.synchronize()
        if not waits:
            with torch.cuda.graph(graph, stream=stream):
                self()
            self.graph = graph
        return self


def _waits_for_gpu(step: Callable[[], object]) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _host_microseconds(run: _Run) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)


class _ColdGpuClock:
    """Empties the L2 first, by reading: writes would leave dirty lines for the run to pay for.

    That also keeps the GPU busy while the host launches the graph.
    """

    def __init__(self, device: torch.device) -> None:
        size = 8 * torch.cuda.get_device_properties(device).L2_cache_size
        self._filler = torch.zeros(size // 4, dtype=torch.float32, device=device)

    def __call__(self, run: _Run) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        self._filler.sum()
        start.record()
        run()
        end.record()
        end.synchronize()
        return 1e3 * float(start.elapsed_time(end))
