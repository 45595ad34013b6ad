"""The gated delta rule keeps the rules of every op."""

# ruff: noqa: RUF012
from dataclasses import replace

import pytest
import torch

from kernels.gated_delta_rule.cases import PATHS
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, NAN, PER_TOKEN, SPLIT, make
from tests.harness.contract import LONG, Contract

HEADS = 2 if harness.ON_GPU else 1
FAR_AXES = (("q", 1), ("k", 0), ("v", 1), ("out", 1), ("g", 1))


def call(path, lengths=None, *, plan=False, **changes):
    """A path with some changes, and whether it is called with a plan."""
    return replace(PATHS[path], lengths=lengths or PATHS[path].lengths, **changes), plan


class DeltaRule(Contract):
    backends = ("cuda", "triton", "ascend", "torch")
    indices = ("state_indices",)
    aligned_on_cuda = ("q", "k", "v", "out", "state")

    def make_inputs(self, case, device, seed=0):
        case, with_plan = case
        inputs = make(case, device, seed)
        if with_plan:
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


class TestPrefill(DeltaRule):
    op = "chunk_gated_delta_rule"
    written = ("out", "initial_state")
    far_path, far_axes = "dense_pool", (*FAR_AXES, ("initial_state", 0))
    sample = call("engine", (3, 3), heads=HEADS, final=True)
    long_sample = call("engine", (LONG,), plan=True)
    in_modes = {"two_chunks": call("engine", value_heads=1)}
    opchecked = {
        "dense": call("dense", (2,)),
        "planned": call("engine", (2,), value_heads=1, plan=True),
    }
    on_gpu = {
        "packed": call("engine", heads=2, value_heads=8),
        "dense": call("dense_pool"),
        "split": call("engine", **SPLIT),
        "planned": call("engine", **SPLIT, plan=True),
        "wide": call("engine", (70, 400, 0, 3), value_heads=24, decay=1e-3, final=True, plan=True),
        "persistent": call("engine", (3, 200, 0, 65, 129, 64, 300), value_heads=48, plan=True),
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
    sample = call("decode_engine", (3, 3, 3), heads=HEADS)
    long_sample = call("decode_engine", (1,) * LONG)
    on_gpu = {"one_token": call("decode_engine", heads=2, value_heads=8)}

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in (*PER_TOKEN, "state_indices")}
