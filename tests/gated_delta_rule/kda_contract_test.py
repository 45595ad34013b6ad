"""Kimi delta attention keeps the rules of every op."""

# ruff: noqa: RUF012
import torch

from tests import harness
from tests.gated_delta_rule import kda_support, support
from tests.gated_delta_rule.support import BF16, NAN, PER_TOKEN
from tests.harness.contract import LONG, Contract

HEADS = 2 if harness.ON_GPU else 1


class Kda(Contract):
    """A case is some changes to `path`. A prefill is planned if it has `plan` among them."""

    backends = kda_support.BACKENDS
    indices = ("state_indices",)
    aligned_on_cuda = ("q", "k", "v", "out", "state")
    path = None

    def make_inputs(self, case, device, seed=0):
        changes = {name: value for name, value in case.items() if name != "plan"}
        inputs = kda_support.make(self.path, device, seed, **changes)
        return support.planned(inputs) if "plan" in case else inputs

    def far_inputs(self, name, device):
        inputs = self.make_inputs({"lengths": (2, 2), "state_dtype": BF16}, device)
        inputs["state_indices"].copy_(torch.tensor([3, 0]))
        return inputs

    def destinations(self, inputs):
        return {"out": torch.full_like(inputs["v"], NAN)}

    def check(self, backend, inputs):
        kda_support.check(backend, inputs)


class TestPrefill(Kda):
    op, path = "chunk_kda", "engine"
    written = ("out", "initial_state")
    aligned_on_cuda = (*Kda.aligned_on_cuda, "g")
    far_axes = (("g", 1), ("out", 1), ("initial_state", 0))
    sample = {"lengths": (3, 3) if harness.ON_GPU else (3,), "heads": HEADS}
    long_sample = {"lengths": (LONG,), "plan": True}
    on_gpu = {
        "packed": {"heads": 4, "lower_bound": None},
        "planned": {"lengths": (70, 1500, 0, 3), "heads": 12, "plan": True},
        "persistent": {"lengths": (3, 200, 0, 65, 129, 64, 300), "heads": 24, "plan": True},
    }

    def some_tokens(self, inputs, tokens):
        if "plan" in inputs:
            inputs["plan"].update([0, tokens.stop])
        bounds = inputs["cu_seqlens"].clamp(max=tokens.stop)
        return support.some_tokens(inputs, tokens) | {"cu_seqlens": bounds}


class TestDecode(Kda):
    op, path = "recurrent_kda", "decode_engine"
    written = ("out", "state")
    far_axes = (("g", 0), ("out", 1), ("state", 0))
    sample = {"lengths": (1, 1, 1), "heads": HEADS}
    long_sample = {"lengths": (1,) * LONG}
    on_gpu = {"three_tokens": {"lengths": (3,) * 5, "heads": 12}}

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in (*PER_TOKEN, "state_indices")}
