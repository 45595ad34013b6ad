"""What the suites of `lora_linear` share: its inputs, a step, and the oracle's verdict."""

import pytest
import torch

import tilewright
from kernels.lora import linear_cases, reference
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

SMALL = Case(7, 1, 3, 16, 64, (24, 40))
# One case for each form that `cuda` takes, and then the shapes that it leaves to two ops.
FUSED = {
    "one_token": Case(1, 1, 8, 16, 4096, (4096, 1024, 1024)),
    "decode": Case(33, 1, 8, 16, 4096, (1000, 264, 776)),
    "prefill": Case(4100, 1, 2, 24, 1024, (4096, 1000, 1048)),
    "scattered_prefill": Case(1000, 1, 12, 32, 1024, (1000, 24)),
}
ON_GPU = FUSED | {
    "wide_decode": Case(128, 1, 40, 64, 4096, (2048, 2048)),
    "fp16": Case(33, 1, 8, 16, 2048, (1024, 264), torch.float16),
    "strided": Case(20, 1, 3, 20, 1027, (131,) * 5),
}
_OPERANDS = ("x", "weight", "a", "b", "ids", "scale", "bias", "ranks")


def each_case(on_gpu):
    """`case` is the small one, and then each of these."""
    large = [pytest.param(case, id=name, marks=pytest.mark.gpu) for name, case in on_gpu.items()]
    return pytest.mark.parametrize("case", [pytest.param(SMALL, id="small"), *large])


def make_inputs(case, device, **options):
    """Every option is in use, as in `lora.mixed_inputs`, and `out` is stale."""
    ids = {"ids": options.pop("ids")} if "ids" in options else {}
    inputs = lora.mixed_inputs(case, device, offset=0, **ids)
    y = inputs["y"]
    inputs["weight"] = linear_cases.random_weight(inputs["x"], y.shape[1])
    inputs["bias"] = y.new_empty(y.shape[1]).normal_()
    return {name: inputs[name] for name in _OPERANDS} | {"out": y.fill_(lora.NAN)} | options


def ids_in_runs(case):
    """Requests of uneven lengths, which start anywhere in a tile. The first takes the last slot."""
    requests = (torch.rand(case.tokens) < 12 / max(case.tokens, 36)).cumsum(0)
    slots = torch.randint(-1, case.adapters, (case.tokens + 1,))
    slots[requests[0]] = case.adapters - 1
    return slots[requests]


def some_tokens(inputs, rows):
    return inputs | {name: inputs[name][rows] for name in ("x", "ids", "out")}


def call(backend, plan, *, x, weight, a, b, scale, ids=None, **options):
    return tilewright.lora_linear(x, weight, a, b, plan, scale, backend=backend, **options)


def make_step(backend, inputs):
    """A step for the harness: it updates a plan of its own, and calls the op."""
    plan = lora.make_plan(inputs)

    def step(**inputs):
        lora.update(plan, inputs["ids"])
        return call(backend, plan, **inputs)

    return step


def result(backend, inputs):
    """In a new tensor."""
    return make_step(backend, inputs)(**lora.as_given(inputs) | {"out": None})


def assert_matches(y, inputs):
    operands = [inputs[name] for name in _OPERANDS]
    assert y.dtype == inputs["x"].dtype
    harness.assert_within(y, reference.linear(*operands), linear_cases.error_bound(*operands))


def assert_right(backend, inputs):
    """The op on the inputs as they lie. It returns `out`, if there is one."""
    y = make_step(backend, inputs)(**lora.as_given(inputs))
    assert inputs["out"] is None or y is inputs["out"]
    assert_matches(y, inputs)
