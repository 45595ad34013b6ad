"""The LoRA ops keep the rules of every op."""

# ruff: noqa: RUF012
from functools import partial

import pytest

from kernels.lora.cases import Case
from tests import harness
from tests.harness.contract import LONG, Contract, also_on
from tests.lora import support as lora

MAX_PARTS = 8  # of a split of K


def axes(**dimensions):
    return [(name, axis) for name, count in dimensions.items() for axis in range(count)]


class Lora(Contract):
    kind = None  # one of `lora.OPS`
    written, indices = ("y",), ("ids",)
    sample, long_sample = Case(7, 1, 2, 16, 64, (24, 40)), Case(LONG, 1, 2, 16, 1024, (256,))
    on_gpu = {
        "decode": Case(32, 1, 8, 16, 4096, (1024, 256, 256)),
        "prefill": Case(2100, 1, 3, 64, 1024, (512, 264)),
        "strided": Case(20, 1, 3, 24, 1027, (131,) * 5),
    }
    lone_layouts = harness.LAYOUTS[2:] if harness.ON_GPU else ("offset",)
    some_tokens = staticmethod(lora.some_tokens)

    def make_inputs(self, case, device, seed=0):
        """Seed 2 gives every token one adapter, and the adapters other ranks and scales."""
        inputs = lora.mixed_inputs(case, device)
        if seed == 1:
            inputs["ids"].random_(-1, case.adapters)
        if seed == 2:
            inputs["ids"].fill_(case.adapters - 1)
            inputs["ranks"], inputs["scale"] = inputs["ranks"].flip(1), -inputs["scale"]
        return inputs

    def far_inputs(self, name, device):
        case = Case(3, 1, 3, 8, 16, (8,) * (3 if name == "hidden" else 1))
        return lora.make_inputs(case, device, ids=[2, 2, 2], hidden_dtype=case.dtype)

    def make_step(self, backend, inputs):
        return lora.make_step(self.kind, backend, inputs)

    def check_placed(self, backend, inputs, place):
        """The oracle makes `hidden`, and so places it. CUDA has two sets of kernels."""
        lora.assert_right(inputs, backend, ops=[self.kind], place=place)
        if backend == "cuda":
            with pytest.MonkeyPatch.context() as monkeypatch:
                lora.treat_every_batch_as_prefill(monkeypatch)
                lora.assert_right(inputs, backend, ops=[self.kind], place=place)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_it_may_be_a_threads_first_call_with_no_update_ahead(self, backend, inputs):
        plan = lora.make_plan(inputs)
        plan.update(inputs["ids"])
        harness.assert_runs_in_a_new_thread(partial(lora.call, self.kind, backend, plan), inputs)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_scratch_is_at_most_the_intermediate_times_its_split(self, step, inputs):
        limit = 0 if self.op == "lora_expand" else MAX_PARTS * inputs["hidden"].nbytes
        assert harness.scratch_bytes(step, inputs) <= limit


class TestShrink(Lora):
    op, kind, written = "lora_shrink", "shrink", ("hidden",)
    ignored = ("ids", "b", "y")
    lone_views, far_axes = ("x", "a", "hidden"), axes(hidden=3)


class TestExpand(Lora):
    op, kind = "lora_expand", "expand"
    ignored = ("ids", "x", "a", "scale")
    lone_views, far_axes = ("hidden", "b", "y"), axes(hidden=3)


class TestOverwrite(TestExpand):
    kind, on_gpu = "overwrite", {}
    lone_views, far_axes = ("y",), axes(y=1)


class TestApply(Lora):
    op, kind = "lora_apply", "apply"
    ignored = ("ids", "hidden")
    lone_views, far_axes = ("x", "a", "b", "y"), axes(x=2, y=2, a=3, b=3)
