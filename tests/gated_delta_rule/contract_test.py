"""The gated delta rule keeps the rules of every op."""

# ruff: noqa: RUF012
import pytest
import torch

from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, NAN, PER_TOKEN, SPLIT, make
from tests.harness.contract import LONG, Contract

HEADS = 2 if harness.ON_GPU else 1
TINY = {"lengths": (2,), "value_heads": 1}


class DeltaRule(Contract):
    """A case is the arguments of `make`, and whether the call has a plan."""

    backends = ("cuda", "triton", "ascend", "torch")
    indices = ("state_indices",)
    aligned_on_cuda = ("q", "k", "v", "out", "state")

    def make_inputs(self, case, device, seed=0):
        inputs = make(device=device, seed=seed, **{n: x for n, x in case.items() if n != "plan"})
        if case.get("plan"):
            return support.planned(inputs)
        if seed == 1 and "cu_seqlens" in inputs:
            inputs["cu_seqlens"][1:-1] //= 3
        return inputs

    def destinations(self, inputs):
        return {"out": torch.full_like(inputs["v"], NAN)}

    def check(self, backend, inputs):
        support.check(support.step_on(backend), inputs)

    @pytest.mark.usefixtures("much_memory")
    def test_offsets_past_32_bits(self, backend, device, far, axis):
        """Here they change no bit."""
        step = support.step_on(backend)
        inputs = make(self.far_path, device, lengths=(3, 3), value_heads=1, state_dtype=BF16)
        inputs |= self.destinations(inputs) | {"g": inputs["g"].to(BF16)}
        inputs["state_indices"].copy_(torch.tensor([3, 0]))
        expected = harness.outcome(step, inputs)
        inputs[far] = harness.far_apart(inputs[far], axis)
        harness.assert_same_bits(inputs | {"returned": step(**inputs)}, expected)


FAR_AXES = (("q", 1), ("k", 0), ("v", 1), ("out", 1), ("g", 1))


class TestPrefill(DeltaRule):
    op = "chunk_gated_delta_rule"
    written = ("out", "initial_state")
    far_path, far_axes = "dense_pool", (*FAR_AXES, ("initial_state", 0))
    sample = {"case": "engine", "lengths": (3, 3), "heads": HEADS, "final": True}
    long_sample = {"case": "engine", "lengths": (LONG,), "plan": True}
    in_modes = {"two_chunks": {"case": "engine", "value_heads": 1}}
    opchecked = {
        "dense": {"case": "dense", **TINY},
        "planned": {"case": "engine", **TINY, "plan": True},
    }
    on_gpu = {
        "packed": {"case": "engine", "heads": 2, "value_heads": 8},
        "dense": {"case": "dense_pool"},
        "split": {"case": "engine", **SPLIT},
        "planned": {"case": "engine", **SPLIT, "plan": True},
        "wide": {
            "case": "engine",
            **SPLIT,
            "lengths": (70, 400, 0, 3),
            "value_heads": 24,
            "plan": True,
        },
        "several_to_a_block": {
            "case": "engine",
            "lengths": (3, 200, 0, 65, 129, 64, 300),
            "value_heads": 48,
            "plan": True,
        },
    }

    def some_tokens(self, inputs, tokens):
        if "plan" in inputs:
            inputs["plan"].update([0, tokens.stop])
        bounds = inputs["cu_seqlens"].clamp(max=tokens.stop)
        return support.some_tokens(inputs, tokens) | {"cu_seqlens": bounds}


class TestDecode(DeltaRule):
    op = "recurrent_gated_delta_rule"
    written = ("out", "state")
    far_path, far_axes = "decode_engine", (*FAR_AXES, ("state", 0))
    sample = {"case": "decode_engine", "lengths": (3, 3, 3), "heads": HEADS}
    long_sample = {"case": "decode_engine", "lengths": (1,) * LONG}
    on_gpu = {"one_token": {"case": "decode_engine", "heads": 2, "value_heads": 8}}

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in (*PER_TOKEN, "state_indices")}
