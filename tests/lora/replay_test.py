"""A call that is replayed after an update of another length serves the tokens that both have."""

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

each_op = pytest.mark.parametrize("op", lora.OPS)
SMALL = Case(1, 1, 3, 16, 32, (16, 8))


class Replay:
    """An op as it was first called, in guarded memory. A GPU's kernels replay from a CUDA graph."""

    def __init__(self, op, backend, case, max_tokens, device):
        self.op, self.backend, self.guards = op, backend, harness.Guards()
        self.inputs, self.name = lora.mixed_inputs(case, device), lora.output_name(op)
        self.out = self.guards.place(self.inputs[self.name], written=True)
        self.plan = tilewright.LoraPlan(case.adapters, max_tokens, device)
        lora.update(self.plan, self.inputs["ids"])
        self.run = self.call
        if harness.ON_GPU and backend != "torch":
            self.run = harness.replay_of(self.call)

    def call(self):
        self.plan._tokens = len(self.inputs["ids"])  # which is all that a graph keeps of the host
        lora.call(self.op, self.backend, self.plan, **{**self.inputs, self.name: self.out})

    def assert_follows(self, ids):
        """It gives the bits of a new call on the ids, cut or padded to its own length."""
        tokens = len(self.inputs["ids"])
        self.out.copy_(self.inputs[self.name])
        lora.update(self.plan, ids)
        self.run()
        own = torch.nn.functional.pad(ids, (0, tokens - len(ids)), value=-1)
        expected = lora.result(self.op, self.backend, {**self.inputs, "ids": own})
        harness.assert_same_bits(self.out, expected)
        self.guards.assert_intact()
        return own


@each_op
@pytest.mark.sanitizer
def test_an_eager_call_of_other_tokens_than_the_update(op, backend, device, monkeypatch):
    monkeypatch.setattr(harness, "ON_GPU", False)
    replay = Replay(op, backend, SMALL._replace(sequences=8), 64, device)
    for ids in ([2] * 8 + [0] * 40 + [1] * 16, [1, -1, 2, 0, 0], [2, 1, 0] * 3, []):
        own = replay.assert_follows(lora.indices(ids, device))
        lora.assert_right({**replay.inputs, "ids": own}, backend, ops=[op])


@hypothesis.settings(max_examples=20 if harness.ON_GPU else 4)
@hypothesis.given(
    st.sampled_from(lora.OPS),
    st.integers(1, 40),
    st.lists(st.lists(st.integers(-1, 2), max_size=70), min_size=1, max_size=3),
)
def test_any_updates(backend, device, op, tokens, updates):
    replay = Replay(op, backend, SMALL._replace(sequences=tokens), 70, device)
    for ids in updates:
        replay.assert_follows(lora.indices(ids, device))


def test_the_calls_one_tile_lies_behind_many_that_are_not_its_own(backend, device):
    replay = Replay("apply", backend, SMALL._replace(sequences=2, adapters=140), 140, device)
    replay.assert_follows(torch.arange(140, device=device).flip(0))


@harness.gpu_kernels
@pytest.mark.parametrize("invariant", [False, True])
@each_op
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(Case(1, 1, 16, 16, 4096, (1024, 256)), id="one token"),
        pytest.param(Case(64, 1, 128, 64, 4096, (1024,)), id="several clusters"),
        pytest.param(Case(2100, 1, 40, 64, 2048, (512, 264)), id="both sizes of tile"),
        pytest.param(Case(8600, 1, 3, 16, 1024, (512,) * 5), id="large tiles"),
        pytest.param(Case(20, 1, 3, 24, 1027, (131,)), id="strided"),
    ],
)
def test_every_schedule_follows_updates_of_any_length(case, op, invariant, backend, device):
    with harness.batch_invariant(invariant):
        replay = Replay(op, backend, case, 9000, device)
        for count in (9000, case.tokens + 1, case.tokens, case.tokens - 1, 5, 0):
            spread = torch.randint(-1, case.adapters, (count,), device=device)
            for ids in (spread, spread.sort(descending=True).values, spread % 2):
                replay.assert_follows(ids)


@harness.gpu_kernels
@pytest.mark.parametrize("sorter", ["torch", "triton"])
@pytest.mark.parametrize("checked", [False, True])
def test_a_captured_update_replaces_any_made_since(checked, sorter, backend, device):
    inputs = lora.mixed_inputs(SMALL._replace(sequences=8), device)
    plan, guards = tilewright.LoraPlan(3, 64, device), harness.Guards()
    y = guards.place(inputs["y"], written=True)

    def step():
        plan.update(inputs["ids"], backend=sorter)
        lora.call("apply", backend, plan, **{**inputs, "y": y})

    with harness.check_indices(checked):
        replay = harness.replay_of(step)
    for count in (64, 3, 0):
        plan.update(torch.randint(-1, 3, (count,), device=device))
        inputs["ids"].random_(-1, 3)
        y.copy_(inputs["y"])
        replay()
        harness.assert_same_bits(y, lora.result("apply", backend, inputs))
    guards.assert_intact()
