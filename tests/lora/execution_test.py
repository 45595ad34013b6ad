"""The LoRA ops give the same bits however they are run, and do no hidden work."""

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora
from tests.lora.support import mixed_inputs, result, some_tokens

TINY = Case(3, 1, 1, 16, 32, (8, 16))


@pytest.mark.parametrize("op", ["shrink", "expand", "apply"])
@harness.kernels_only
@pytest.mark.parametrize(
    "case",
    [
        Case(33, 1, 1, 16, 1024, (8,)),
        pytest.param(Case(2100, 1, 4, 16, 4096, (1024, 264)), marks=pytest.mark.gpu),
        pytest.param(Case(4100, 1, 2, 32, 14336, (512,)), marks=pytest.mark.gpu),
        pytest.param(Case(2100, 1, 3, 136, 2048, (256,) * 5), marks=pytest.mark.gpu),
        pytest.param(Case(2100, 1, 4, 24, 2049, (131, 7)), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_batch_invariance(op, case, backend, device):
    inputs = mixed_inputs(case, device)
    with harness.batch_invariant():
        whole = result(op, backend, inputs)
        for count in (1, 2, 7, 40, 129, 700) if harness.ON_GPU else (4,):
            rows = torch.randperm(case.tokens, device=device)[:count]
            part = result(op, backend, some_tokens(inputs, rows))
            harness.assert_same_bits(part, whole[..., rows, :])


@harness.kernels_only
def test_the_batch_invariant_mode_is_right(backend, device):
    case = Case(2100, 1, 3, 64, 1024, (512, 264)) if harness.ON_GPU else TINY._replace(k=1024)
    with harness.batch_invariant():
        lora.assert_right(mixed_inputs(case, device), backend)


@pytest.mark.parametrize("sorter", ["torch", "triton"])
def test_opcheck_of_the_update(sorter, device):
    plan, ids = tilewright.LoraPlan(2, 4, device), lora.indices([1, -1, 0], device)
    harness.assert_opcheck(lambda ids: plan.update(ids, backend=sorter), {"ids": ids})


@pytest.mark.usefixtures("plain_inductor")
@pytest.mark.parametrize(
    ("compiler", "counts", "options"),
    [("aot_eager", (3, 2, 5), {"scale": 0.5, "ranks": None}), ("inductor", (3,), {})],
    ids=["plain", "inductor"],
)
def test_a_compiled_layer_writes_through_a_view(compiler, counts, options, backend, device):
    batches = [mixed_inputs(TINY._replace(sequences=n), device, **options) for n in counts]
    plan = lora.make_plan(batches[0], spare_tokens=8)

    def layer(**inputs):
        lora.update(plan, inputs["ids"])
        for op in ("shrink", "expand", "apply"):
            lora.call(op, backend, plan, **{**inputs, "y": inputs["y"][:, :-8]})

    harness.assert_compiles_whole(layer, *batches, compiler=compiler)
