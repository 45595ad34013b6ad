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
            if kernel.schedule == "persistent":  # it splits as the config says
                return choices[0]._replace(problem=forced.problem, kernel=kernel, own_tiling=tiling)
            return forced._replace(splits=min(splits, forced.steps))

        launches.clear()
        monkeypatch.setattr(tuning, "best", choice)

    yield force
    launches.clear()
