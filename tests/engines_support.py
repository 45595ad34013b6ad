"""Fixtures of the suites that drive our ops through an engine. List it in `pytest_plugins`."""

import pytest

from tilewright._runtime import triton_support
from tilewright._runtime.dispatch import Op


@pytest.fixture
def interpreter_only_if_forced(request, monkeypatch):
    """A user's CPU has no Triton interpreter to default to, and whole models are slow in it."""
    if "backend" not in request.fixturenames:
        monkeypatch.setattr(triton_support, "INTERPRETING", False)


@pytest.fixture
def calls(monkeypatch):
    """The name and the arguments of each op that runs."""
    seen, run = [], Op._run

    def record(op, call, backend=None):
        seen.append((op.name, call))
        run(op, call, backend)

    monkeypatch.setattr(Op, "_run", record)
    return seen
