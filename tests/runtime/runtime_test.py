"""The runtime, through a toy op whose back ends record what they are asked."""

from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

import tilewright
from tests import harness
from tilewright._runtime import dispatch, modes, selection
from tilewright._runtime.backend import Declined, Unavailable
from tilewright._runtime.checks import Checker


class Add(NamedTuple):
    out: torch.Tensor
    amount: float
    times: int


def validate(check, call):
    check.tensor("out", call.out, ["N"], [torch.float32], written=True)
    check.number("amount", call.amount)
    check.integer("times", call.times, min=0)


_toy = SimpleNamespace()


def toy_add(name, call):
    if name in _toy.declining:
        raise _toy.refusal(f"{name} is busy")
    _toy.prepared.append(name)
    return lambda call: call.out.add_(call.amount * call.times)


ADD = dispatch.Op(
    "toy_add",
    Add,
    "Tensor(a!) out, float amount, int times",
    family="toy",
    backends={name: partial(toy_add, name) for name in ("cuda", "triton", "torch")},
    validate=validate,
    check_indices=lambda check, call: check.indices("out", call.out, 10),
)


@pytest.fixture
def toy(monkeypatch):
    """Back ends decline if they are in `declining`, and otherwise add their names to `prepared`."""
    vars(_toy).update(declining=set(), refusal=Declined, prepared=[])
    monkeypatch.setattr(ADD, "_launches", {})
    selection.warn_once.cache_clear()
    return _toy


def add(out=None, amount=1.0, times=1, backend=None):
    out = torch.zeros(4) if out is None else out
    ADD(Add(out, amount, times), backend)
    return out


def test_the_first_back_end_that_accepts_serves(toy):
    toy.declining = {"cuda"}
    assert add(amount=2.0, times=3).tolist() == [6] * 4
    assert toy.prepared == ["triton"]


def test_a_forced_back_end_never_falls_back(toy):
    toy.declining = {"triton"}
    with pytest.raises(ValueError, match=r"toy_add: the triton back end .*: triton is busy$"):
        add(backend="triton")
    assert not toy.prepared


def test_when_all_decline_every_reason_is_shown(toy):
    toy.declining = set(ADD.backends)
    with pytest.raises(ValueError, match=r"cuda is busy; .* triton is busy; .* torch is busy"):
        add()


@pytest.mark.parametrize(("where", "warnings"), [("cpu", 0), ("meta", 1)])
def test_falling_back_to_torch_off_the_cpu_is_logged_once(where, warnings, toy, caplog):
    toy.declining = {"cuda", "triton"}
    for size in (1, 2):
        add(torch.zeros(size, device=where))
    assert ["cuda is busy" in message for message in caplog.messages] == [True] * warnings


@pytest.mark.parametrize("refusal", [Declined, Unavailable])
def test_a_slow_path_that_can_be_mended_is_logged_once(refusal, toy, caplog):
    toy.declining, toy.refusal = {"cuda"}, refusal
    for size in (1, 2):
        add(torch.zeros(size))
    line = "toy_add runs on triton, since its cuda back end is unavailable: cuda is busy"
    assert caplog.messages == [line] * (refusal is Unavailable)


def test_new_addresses_and_floats_keep_the_signature(toy):
    first, second = add(amount=1.0), add(amount=2.5)
    assert (first[0], second[0], len(toy.prepared)) == (1, 2.5, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"out": torch.zeros(5)},
        {"out": torch.zeros(8)[::2]},
        {"out": torch.zeros(5)[1:]},
        {"times": 2},
        {"backend": "torch"},
    ],
    ids=["shape", "stride", "alignment", "integer", "backend"],
)
def test_all_that_a_back_end_may_decide_by_is_in_the_signature(change, toy):
    add()
    add(**change)
    assert len(toy.prepared) == 2


def test_the_batch_invariant_mode_is_in_the_signature(toy):
    with harness.batch_invariant(False):
        add()
        tilewright.set_batch_invariant(True)
        assert modes.batch_invariant
        add()
    assert len(toy.prepared) == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"times": True}, TypeError, "times must be an int, got True"),
        ({"times": 1.0}, TypeError, "times must be an int, got 1.0"),
        ({"times": {}}, TypeError, "times must be an int, got {}"),
        ({"amount": float("nan")}, ValueError, "amount must be finite in fp32, got nan"),
        ({"amount": 1e39}, ValueError, "amount must be finite in fp32, got 1e"),
        ({"backend": ["cuda"]}, ValueError, "backend must be None or one of"),
        ({"out": torch.zeros(4).to_sparse()}, TypeError, "out must be a dense tensor"),
        ({"out": torch.zeros(4, dtype=torch.int32)}, TypeError, "out must be torch.float32"),
        ({"out": torch.zeros(4, requires_grad=True)}, ValueError, "out must be detached"),
    ],
    ids=["bool", "float", "unhashable", "nan", "huge", "backend", "sparse", "dtype", "grad"],
)
def test_a_good_call_does_not_let_a_bad_one_through(change, error, message, toy):
    add()
    with pytest.raises(error, match=f"toy_add: {message}"):
        add(**change)


class Wrapper(torch.Tensor):
    """Like DTensor, it has no memory of its own."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return function(args[0].inner, *args[1:], **(kwargs or {}))


def test_a_wrapper_of_tensors_never_reaches_a_kernel(toy):
    add()
    assert add(Wrapper(torch.zeros(4))).inner.tolist() == [1] * 4
    assert toy.prepared == ["cuda", "torch"]
    with pytest.raises(ValueError, match="needs plain tensors, and one is of type Wrapper"):
        add(Wrapper(torch.zeros(4)), backend="triton")


def test_signatures_do_not_pile_up(toy, monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_SIGNATURES", 4)
    for times in range(20):
        assert add(times=times)[0] == times
    assert len(ADD._launches) <= 4


def test_indices_are_checked_on_every_call_and_only_when_asked(toy):
    with harness.check_indices(False):
        add(torch.full((4,), 10.0))
    with harness.check_indices(), pytest.raises(ValueError, match=r"in \[0, 10\), got 10"):
        add(torch.full((4,), 10.0))


def test_a_written_view_must_not_overlap_itself():
    windows = torch.zeros(6).unfold(0, 3, 1)
    Checker("op").tensor("x", windows, [4, 3], [torch.float32])
    with pytest.raises(ValueError, match="op: y must be a view whose elements do not share"):
        Checker("op").tensor("y", windows, [4, 3], [torch.float32], written=True)


def test_the_registered_op_runs_the_same_back_ends(toy):
    out = torch.zeros(4)
    torch.ops.tilewright.toy_add(out, 2.0, 2, "triton")
    assert (out[0], toy.prepared) == (4, ["triton"])


@pytest.mark.parametrize(
    ("max_tokens", "counts"), [(0, []), (1, [1]), (8, [1, 2, 4, 8]), (9, [1, 2, 4, 8, 9])]
)
def test_warmup_visits_each_power_of_two(max_tokens, counts):
    visited = []
    tilewright.warmup(visited.append, max_tokens)
    assert visited == counts


def test_bad_arguments_of_the_switches():
    with pytest.raises(TypeError, match="warmup: step must be callable, got int"):
        tilewright.warmup(8, 8)
    with pytest.raises(ValueError, match="warmup: max_tokens must be at least 0, got -1"):
        tilewright.warmup(print, -1)
    with pytest.raises(TypeError, match="set_batch_invariant: enabled must be a bool, got 'no'"):
        tilewright.set_batch_invariant("no")


FRESH_PROCESS = """
import sys, torch
before = set(sys.modules)
import tilewright
from tilewright._runtime import modes

assert not torch.cuda.is_initialized()
assert not [name for name in set(sys.modules) - before if name.endswith(("_cuda", "triton"))]
assert not {"peft", "transformers", "tilewright.integrations"} & set(sys.modules)
assert (modes.batch_invariant, modes.check_indices) == (True, False)

device, *backends = sys.argv[1:]
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device=device)
plan = tilewright.LoraPlan(1, 1, device)
plan.update(torch.zeros(1, dtype=torch.int32, device=device))
for backend in backends:
    y = ones(1, 8)
    tilewright.lora_apply(ones(1, 16), [ones(1, 8, 16)], [ones(1, 8, 8)], y, plan, backend=backend)
    assert y.tolist() == [[129] * 8], (backend, y)
"""


def test_a_fresh_process_imports_lazily_and_applies_its_first_call_once(device):
    switches = {"TILEWRIGHT_BATCH_INVARIANT": "1", "TILEWRIGHT_CHECK": "0"}
    harness.run_python(FRESH_PROCESS, str(device), *harness.settings.BACKENDS, **switches)
