"""Clocks: of the work on the device, and of the Python that enqueues it."""

import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch

Steps = Sequence[Callable[[], object]]

_BURSTS = 10
_CALLS_PER_BURST = 100  # too few to fill the driver's queue, which would make the host wait
_GPU_US_PER_BURST = 5000
_MAX_IDLE_BYTES = 8 << 30  # in torch's cache


class Timing(NamedTuple):
    microseconds: float
    in_graph: bool


class Run:
    """Steps in a row, warmed up. On a GPU they are a CUDA graph, unless they wait for the GPU."""

    def __init__(self, steps: Steps, device: torch.device) -> None:
        self.steps = steps
        self.graph = None if device.type == "cpu" else _capture(steps)
        self()

    def __call__(self) -> None:
        if self.graph is None:
            _call_each(self.steps)
        else:
            self.graph.replay()


def time_in_turn(contenders: Sequence[Steps], device: torch.device, rounds: int) -> list[Timing]:
    return time_runs([Run(steps, device) for steps in contenders], device, rounds)


def time_runs(runs: Sequence[Run], device: torch.device, rounds: int) -> list[Timing]:
    """Each run's median time per step. They take turns, so all meet the same clock speeds."""
    turns = [*runs] * rounds
    times = [*map(_host_microseconds, turns)] if device.type == "cpu" else _cold_gpu(turns, device)
    return [
        Timing(statistics.median(times[i :: len(runs)]) / len(run.steps), run.graph is not None)
        for i, run in enumerate(runs)
    ]


def python_microseconds(step: Callable[[], object], calls: int, step_us: float) -> float:
    """The median time to enqueue one of the `calls` calls of a step that takes a GPU `step_us`."""
    burst = [step] * max(1, min(_CALLS_PER_BURST // calls, int(_GPU_US_PER_BURST / step_us)))
    times = []
    for _ in range(1 + _BURSTS):
        times.append(_host_microseconds(partial(_call_each, burst)) / (len(burst) * calls))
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


def _call_each(steps: Steps) -> None:
    for step in steps:
        step()


def _capture(steps: Steps) -> torch.cuda.CUDAGraph | None:
    """Without `torch.cuda.graph`, which empties torch's cache each time, at a cost of its own."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        _call_each(steps)  # compiles, and gives this stream its workspaces
        waits = _waits_for_gpu(steps[0])
        torch.cuda.synchronize()
        if waits:
            return None
        # Dead graphs' memory stays in the cache, and a capture that runs short cannot free it.
        if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MAX_IDLE_BYTES:
            torch.cuda.empty_cache()
        graph.capture_begin()
        try:
            _call_each(steps)
        finally:
            graph.capture_end()
    return graph


@cache
def _capture_stream() -> torch.cuda.Stream:
    """One for all graphs, since memory that is cached for one stream serves no other."""
    return torch.cuda.Stream()


def _waits_for_gpu(step: Callable[[], object]) -> bool:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def _host_microseconds(run: Callable[[], None]) -> float:
    start = time.perf_counter()
    run()
    return 1e6 * (time.perf_counter() - start)


def _cold_gpu(runs: Sequence[Run], device: torch.device) -> list[float]:
    """Microseconds. Reads empty the L2 first: writes would leave dirty lines for a run to pay for.

    Among graphs the host never waits, so it gets ahead of the GPU, and its stalls are not timed.
    """
    size = 8 * torch.cuda.get_device_properties(device).L2_cache_size
    filler = torch.zeros(size // 4, dtype=torch.float32, device=device)
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in runs]
    for run, (start, end) in zip(runs, spans, strict=True):
        if run.graph is None:  # or the queue would hide its Python
            torch.cuda.synchronize()
        filler.sum()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in spans]
