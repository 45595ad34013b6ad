"""A step gives the same outcome however it is run: again, from a graph, or on another stream."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.harness.compare import assert_same_bits

_SLOW_CYCLES = 40_000_000  # about 20 ms


def copied(tensors):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tensors)


def outcome(step, inputs):
    """Run `step` on copies of `inputs`. Returns the copies, with its result under "returned"."""
    return _run(step, copied(inputs))


def assert_refused(step, inputs, error, match):
    """The step raises, and has written nothing."""
    before = copied(inputs)
    with pytest.raises(error, match=match):
        step(**inputs)
    assert_same_bits(inputs, before)


def assert_repeatable(step, inputs, times=200):
    """Repeats queue up in bursts with no sync between them, so that races have their chance."""
    first = outcome(step, inputs)
    for done in range(1, times, 20):
        burst = [outcome(step, inputs) for _ in range(min(20, times - done))]
        assert_same_bits(_stacked(burst), _stacked([first] * len(burst)))


def replay_of(call):
    """Calls it once, which compiles its kernels, and then captures it in a CUDA graph."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def assert_graph_replays(step, captured, *later):
    """A graph captured on one set of inputs equals eager calls on each later set, and on it."""
    outcome(step, captured)  # compiles what the capture needs
    static, graph = copied(captured), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = _run(step, static)
    for inputs in (*later, captured):
        _overwrite(static, inputs)
        graph.replay()
        assert_same_bits(result, outcome(step, inputs))


def assert_chain_keeps_its_order(chain, inputs):
    """`chain(between, **inputs)` makes dependent calls. A sync between them changes no bit.

    Returns its outcome.
    """
    queued, synced = partial(chain, lambda: None), partial(chain, torch.cuda.synchronize)
    expected = outcome(synced, inputs)
    assert_same_bits(outcome(queued, inputs), expected)
    assert_graph_replays(queued, inputs, inputs)
    return expected


def assert_follows_stream(step, inputs):
    """On a side stream, the step waits for a slow producer of its inputs."""
    expected = outcome(step, inputs)
    late = pytree.tree_map_only(torch.Tensor, torch.zeros_like, inputs)
    with torch.cuda.stream(torch.cuda.Stream()):
        # An allocation from the driver may wait for the producer, so fill this stream's pool first.
        torch.cuda.synchronize()
        outcome(step, inputs)
        torch.cuda._sleep(_SLOW_CYCLES)
        _overwrite(late, inputs)
        result = _run(step, late)
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


def assert_runs_in_a_new_thread(step, inputs):
    """Such a thread has no CUDA context yet, which the driver's own functions need."""
    expected = outcome(step, inputs)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(_run, step, copied(inputs)).result()
    assert_same_bits(result, expected)


def assert_never_syncs(step, inputs):
    expected, inputs = outcome(step, inputs), copied(inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = _run(step, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(result, expected)


def scratch_bytes(step, inputs):
    """The most GPU memory that the step asks for at once, what it returns included."""
    outcome(step, inputs)
    inputs = copied(inputs)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(**inputs)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def run_python(code, *arguments, **variables):
    """What a fresh process prints. It has our import path, and these variables beside ours."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def _run(step, inputs):
    return {**inputs, "returned": step(**inputs)}


def _overwrite(destination, source):
    for name, value in destination.items():
        for old, new in zip(*map(pytree.tree_leaves, (value, source[name])), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)


def _stacked(outcomes):
    def stack(*leaves):
        return torch.stack(leaves) if isinstance(leaves[0], torch.Tensor) else None

    return pytree.tree_map(stack, *outcomes)
