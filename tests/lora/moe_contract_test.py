"""LoRA on experts keeps the rules of every op."""

# ruff: noqa: RUF012
import torch

from kernels.lora.moe_cases import Case
from tests import harness
from tests.harness.contract import LONG, Contract, also_on
from tests.lora import moe_support as moe
from tests.lora.contract_test import axes


class TestApply(Contract):
    op, written, indices = "lora_moe_apply", ("y",), ("ids",)
    ignored, aligned_on_cuda = moe.ROUTING, ("x", "a", "b", "y")
    sample, long_sample = Case(4, 2, 2, 2, 16, 64, (24, 40)), Case(LONG, 2, 2, 4, 16, 256, (256,))
    on_gpu = {
        "decode": Case(16, 8, 4, 64, 16, 2048, (768, 768)),
        "prefill": Case(3300, 4, 2, 16, 64, 384, (264,), torch.float16, per_pair=True),
    }
    lone_views, far_axes = ("x", "a", "b", "y"), axes(x=2, y=2, a=2, b=2)
    some_tokens = staticmethod(moe.some_tokens)

    def make_inputs(self, case, device, seed=0):
        """Seed 2 gives every token one adapter, and the adapters other ranks and scales."""
        inputs = moe.mixed_inputs(case, device)
        if seed == 2:
            inputs["ids"].fill_(1)
            inputs["ranks"], inputs["scale"] = inputs["ranks"].flip(1), -inputs["scale"]
        return inputs

    def far_inputs(self, name, device):
        inputs = moe.make_inputs(Case(3, 3, 3, 3, 8, 16, (8,), per_pair=True), device)
        inputs["ids"].fill_(2)
        return inputs

    def make_step(self, backend, inputs):
        return moe.make_step(backend, inputs)

    def check(self, backend, inputs):
        before = inputs | {"y": inputs["y"].clone()}
        moe.make_step(backend, inputs)(**inputs)
        moe.assert_close(inputs["y"], before)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_it_needs_no_scratch(self, step, inputs):
        assert harness.scratch_bytes(step, inputs) == 0
