"""Fixtures of the GEMM suites."""

import pytest

import tilewright
from tilewright.ops.gemm.cuda import candidates, tuning


@pytest.fixture
def choose(monkeypatch):
    """Makes calls with no config take a kernel, and forgets those launches afterwards."""
    launches = tilewright.gemm.__globals__["GEMM"]._launches

    def force(kernel, splits=1, transposed=False, tiling=None):
        def choice(choices, problem, gpu):
            forced = candidates.Choice(kernel, problem.transposed() if transposed else problem)
            forced = forced._replace(splits=min(splits, forced.steps), own_tiling=tiling)
            if kernel.schedule != "persistent":
                return forced
            if kernel.adds_runs:
                return forced._replace(splits=1, runs=forced.splits)
            if all(other.kernel.schedule != "swap_ab" for other in choices):  # as a config says
                return forced._replace(splits=choices[0].splits, split_mode=choices[0].split_mode)
            return forced

        launches.clear()
        monkeypatch.setattr(tuning, "best", choice)

    yield force
    launches.clear()
