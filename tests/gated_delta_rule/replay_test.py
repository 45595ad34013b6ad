"""A prefill that is replayed after any update of its plan serves what both of them have."""

import copy
from itertools import accumulate

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tilewright
from kernels.gated_delta_rule.cases import RAW, Case
from tests import harness
from tests.gated_delta_rule.support import NAN, PER_TOKEN, assert_right, make, run

SMALL = {"value_heads": 2 if harness.ON_GPU else 1, **RAW}


class Replay:
    """A prefill as it was first called, in guarded memory. A GPU's kernels replay from a graph."""

    def __init__(self, backend, case, device, *, from_graph=harness.ON_GPU):
        self.backend, self.guards = backend, harness.Guards()
        self.inputs = make(case, device)
        self.plan = tilewright.GatedDeltaPlan(9, 30000, device)
        self.plan.update(self.inputs.pop("cu_seqlens").tolist())
        self.captured = copy.copy(self.plan)  # its views, which are all that a graph keeps
        self.inputs["out"] = torch.full_like(self.inputs["v"], NAN)
        tensors = {name: x for name, x in self.inputs.items() if torch.is_tensor(x)}
        self.placed = {name: self.guards.place(x, written=True) for name, x in tensors.items()}
        self.run = self.call
        if from_graph and backend != "torch":
            self.run = harness.replay_of(self.call)

    def call(self):
        self.results = run(self.backend, **self.inputs | self.placed, plan=self.captured)

    def assert_follows(self, lengths):
        """Tokens that the update lacks hold NaN. Its missing sequences name a live one's row."""
        bounds = [0, *accumulate(lengths)]
        sequences = len(self.captured.tables.order)
        shared = min(sequences, len(lengths))
        own = bounds[: shared + 1] + bounds[shared : shared + 1] * (sequences - shared)
        before = copy.deepcopy(self.inputs)
        for name in PER_TOKEN:
            before[name][0, own[-1] :] = NAN
        if "state_indices" in before:
            before["state_indices"][shared:] = before["state_indices"][0].item()
        for name, x in self.placed.items():
            x.copy_(before[name])

        self.plan.update(bounds)
        self.run()
        self.guards.assert_intact()

        o, final = self.results
        assert not final[shared:].any()
        served = {"cu_seqlens": torch.tensor(own[: shared + 1], device=o.device)}
        by_sequence = "state_indices" if "state_indices" in before else "initial_state"
        before, after = (
            x | served | {by_sequence: x[by_sequence][:shared]}
            for x in (before, before | self.placed)
        )
        assert_right(before, after, o, final[:shared])


UPDATES = {
    "fewer_sequences": (5, 66, 9),
    "more_sequences": (2, 3, 4, 5, 66),
    "fewer_tokens": (1, 2, 0, 7),
    "more_tokens": (9, 130, 3, 200),
    "fewer_of_both": (7,),
    "more_of_both": (1, 0, 70, 3, 500, 64, 9),
    "nothing": (),
}


@pytest.mark.sanitizer
@pytest.mark.parametrize("state", ["given", "pool"])
@pytest.mark.parametrize("update", UPDATES)
def test_an_eager_call_of_other_counts_than_the_update(backend, device, state, update):
    case = Case((3, 66, 1, 10), state=state, **SMALL)
    Replay(backend, case, device, from_graph=False).assert_follows(UPDATES[update])


@hypothesis.settings(max_examples=20 if harness.ON_GPU else 4)
@hypothesis.given(
    st.lists(st.integers(0, 70), min_size=1, max_size=4),
    st.lists(st.lists(st.integers(0, 90), max_size=6), min_size=1, max_size=3),
)
def test_any_updates(backend, device, lengths, updates):
    replay = Replay(backend, Case(tuple(lengths), state="pool", **SMALL), device)
    for update in updates:
        replay.assert_follows(update)


@harness.gpu_kernels
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("length", "value_heads"),
    [(70, 4), (130, 48), (3250, 2)],
    ids=["with a helper", "blocks that stay", "cut into pieces"],
)
def test_every_schedule_follows_other_counts(backend, device, length, value_heads, invariant):
    case = Case((length,) * 4, value_heads=value_heads, state="pool", decay=1e-3, **RAW)
    with harness.batch_invariant(invariant):
        replay = Replay(backend, case, device)
        for update in (*UPDATES.values(), (4 * length - 9,), (3, 20000), (1,) * 8 + (20000,)):
            replay.assert_follows(update)


def test_an_update_inside_a_capture_is_refused(device, monkeypatch):
    plan = tilewright.GatedDeltaPlan.build([0, 4, 10], device)
    refused = pytest.raises(ValueError, match=r"^GatedDeltaPlan\.update: .* CUDA graph")
    if harness.ON_GPU:
        with torch.cuda.graph(torch.cuda.CUDAGraph()), refused:
            plan.tables.order.clone()  # torch warns of an empty graph
            plan.update([0, 3])
    else:
        monkeypatch.setattr(
            "tilewright.ops.gated_delta_rule.plan.is_capturing", lambda memory: True
        )
        with refused:
            plan.update([0, 3])
    assert (plan.tokens, plan.tables.cu_seqlens.tolist()) == (10, [0, 4, 10])
