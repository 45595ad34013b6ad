"""Fixtures of the suites that drive our ops through an engine. List it in `pytest_plugins`."""

import ast
import copy
import inspect
import re
import traceback
from collections import Counter

import pytest
import torch

from tilewright._runtime import triton_support
from tilewright._runtime.dispatch import Op

ROPE, PREFILL, STEP = "qknorm_rope", "gated_delta_prefill", "gated_delta_step"

# Where `accelerate` compares us with the engine, on modules of its own.
_TRIALS = ("Patch.__init__", "Fusion.__init__", "require_compatible")


@pytest.fixture
def interpreter_only_if_forced(request, monkeypatch):
    """A user's CPU has no Triton interpreter to default to, and whole models are slow in it."""
    if "backend" not in request.fixturenames:
        monkeypatch.setattr(triton_support, "INTERPRETING", False)


def _in_trial():
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_qualname in _TRIALS for frame, _ in frames)


def record_calls(monkeypatch, only=None, with_arguments=True):
    """A list that gets the name and the arguments of each op that runs outside a trial."""
    seen, run = [], Op._run

    def record(op, call, backend=None):
        if only in (None, op.name) and not _in_trial():
            seen.append((op.name, call if with_arguments else None))
        run(op, call, backend)

    monkeypatch.setattr(Op, "_run", record)
    return seen


@pytest.fixture
def calls(monkeypatch):
    return record_calls(monkeypatch)


def counts(calls):
    return Counter(name for name, _ in calls)


@pytest.fixture
def rewrite(monkeypatch):
    """Makes a future release: edits the source of a function of a module or of a class."""

    def edit(owner, name, *replacements):
        module = inspect.getmodule(owner)
        tree = ast.parse(inspect.getsource(module))
        if owner is not module:
            tree = _definition(tree, owner.__name__)
        source = ast.unparse(_definition(tree, name))
        for pattern, replacement in replacements:
            source, count = re.subn(pattern, replacement, source)
            assert count, f"{name} has no {pattern}"
        defined = {}
        exec(compile(source, module.__file__, "exec"), vars(module), defined)
        monkeypatch.setattr(owner, name, defined[name])

    return edit


def _definition(tree, name):
    return next(node for node in tree.body if getattr(node, "name", None) == name)


def _random_states():
    """Of the CPU's generator, and of each GPU's."""
    return [state.tolist() for state in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())]


def assert_trial_leaves_no_trace(accelerate, model):
    """In any setting, it runs none of the model, draws no random number and changes no weight."""
    for module in model.modules():
        module.register_forward_pre_hook(lambda *_: pytest.fail("the trial ran the model"))
    weights, states = copy.deepcopy(model.state_dict()), _random_states()
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        accelerate(model)
    assert _random_states() == states
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
