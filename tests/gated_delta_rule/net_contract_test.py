"""The gated delta net keeps the rules of every op."""

# ruff: noqa: RUF012
from dataclasses import replace
from functools import partial

import torch

import tilewright
from kernels.gated_delta_rule.net_cases import PATHS, Case, op_for
from tests import harness
from tests.gated_delta_rule import net_support
from tests.gated_delta_rule.support import BF16, NAN
from tests.harness.contract import LONG, Contract

HEADS = {"heads": 2, "value_heads": 4} if harness.ON_GPU else {"heads": 1, "value_heads": 1}


class DeltaNet(Contract):
    backends = ("cuda", "triton", "ascend", "torch")
    written = net_support.WRITTEN
    indices = ("state_indices",)
    far_axes = (("qkv", 0), ("z", 0), ("out", 0), ("g", 0), ("conv_state", 0), ("state", 0))

    def make_inputs(self, case, device, seed=0):
        return net_support.make(case, device, seed)

    def far_inputs(self, name, device):
        inputs = self.make_inputs(replace(self.sample, state_dtype=BF16), device)
        indices, last = inputs["state_indices"].view(-1), len(inputs["state"]) - 1
        indices[indices == last] = int(indices[0])
        indices[0] = last
        return inputs

    def destinations(self, inputs):
        return {"out": torch.full_like(inputs["z"], NAN)}

    def check(self, backend, inputs):
        net_support.check(backend, inputs)


class TestStep(DeltaNet):
    op = "gated_delta_step"
    aligned_on_cuda = ("state",)
    sample = Case((2, 1), drafts=2, bias=True, **HEADS)
    long_sample = Case((1,) * LONG)
    on_gpu = {
        "one_token": Case((1,) * 40, heads=4, value_heads=16),
        "drafts": replace(PATHS["drafts"], lengths=(4, 0, 1, 3) * 10, value_heads=16),
    }

    def some_tokens(self, inputs, tokens):
        if "cu_seqlens" in inputs:
            changes = {"cu_seqlens": inputs["cu_seqlens"].clamp(max=tokens.stop)}
        else:
            changes = {"state_indices": inputs["state_indices"][tokens]}
        return net_support.some_tokens(inputs, tokens) | changes


class TestStepWithRecords(TestStep):
    far_axes = (("draft_records", 0),)
    sample = Case((3, 2), drafts=3, records=True, **HEADS)
    long_sample = Case((2,) * (LONG // 2), drafts=2, records=True)
    on_gpu = {"records": replace(PATHS["records"], lengths=(4, 0, 1, 3, 2) * 8, value_heads=16)}


class TestPrefill(DeltaNet):
    op = "gated_delta_prefill"
    aligned_on_cuda = ("qkv", "z", "out")
    ignored = ("cu_seqlens",)
    lone_views = ("qkv", "out")
    sample = Case((2, 1), prefill=True, checkpoints=(0, 0), bias=True, **HEADS)
    long_sample = Case((LONG,), prefill=True, checkpoints=(128,))
    on_gpu = {
        "cached": Case((70, 400, 0, 3), prefill=True, checkpoints=(64, 256, 0, 0), value_heads=8)
    }

    def make_inputs(self, case, device, seed=0):
        inputs = net_support.make(case, device, seed)
        return inputs | {
            "plan": tilewright.GatedDeltaPlan.build(inputs["cu_seqlens"].tolist(), device)
        }

    def make_step(self, backend, inputs):
        return partial(op_for(tilewright, inputs), backend=backend)

    def some_tokens(self, inputs, tokens):
        bounds = inputs["cu_seqlens"].clamp(max=tokens.stop)
        plan = tilewright.GatedDeltaPlan.build(bounds.tolist(), bounds.device)
        return net_support.some_tokens(inputs, tokens) | {"plan": plan}
