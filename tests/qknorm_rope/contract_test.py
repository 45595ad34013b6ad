"""QK-norm + RoPE and the cache write keep the rules of every op."""

# ruff: noqa: RUF012
from dataclasses import replace

import torch

from kernels.qknorm_rope.cases import PATHS, make_inputs, some_tokens
from tests import harness
from tests.harness.contract import LONG, Contract, also_on
from tests.qknorm_rope.support import EVERYTHING, READ, ROTATE, STORE, WRITTEN, check, step_on


class TestRotate(Contract):
    op = "qknorm_rope"
    written, indices = ("q", "k"), ("positions",)
    sample, long_sample = replace(ROTATE, tokens=3), replace(ROTATE, tokens=LONG)
    far_axes = [("q", 0)]
    some_tokens = staticmethod(some_tokens)

    def make_inputs(self, case, device, seed=0):
        inputs = make_inputs(case, device, seed)
        if case.scales_on_device:
            inputs["k_scale"] *= 3**seed
            inputs["v_scale"] *= 5**seed
        return inputs

    def check(self, backend, inputs):
        check(step_on(backend), inputs)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_it_needs_no_scratch(self, step, inputs):
        assert harness.scratch_bytes(step, inputs) == 0


class TestStore(TestRotate):
    op = "qknorm_rope_store"
    written, indices = WRITTEN, ("positions", "slots")
    sample, long_sample = replace(STORE, tokens=3), replace(STORE, tokens=LONG)
    on_gpu = {
        "vectors": replace(STORE, tokens=67),
        "general": replace(PATHS["store_d70"], tokens=67),
        "everything": EVERYTHING,
    }
    as_views = {"everything": replace(EVERYTHING, tokens=3)}
    opchecked = {"general": replace(PATHS["store_d70"], tokens=2)}
    compiled = {"no norm": replace(PATHS["store_llama"], tokens=3)}
    lone_views, lone_layouts = WRITTEN + READ, ("offset", "stepped")
    far_axes = [(name, 0) for name in (*WRITTEN, "v", "cos_sin_cache")]
    far_axes += [("q", 1), ("q", 2), ("v", 1), ("v_cache", 1)]

    def far_inputs(self, name, device):
        """With three or more rows, the stride fits in 32 bits, and only the product does not."""
        inputs = make_inputs(replace(STORE, tokens=3, k_heads=3, block_size=3), device)
        inputs["positions"][0] = 255
        return inputs | {"slots": torch.tensor([8, 0, 4], device=device)}
