"""The LoRA ops give the same bits however they are run, and do no hidden work."""

from functools import partial

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora
from tests.lora.support import make_step, mixed_inputs, result, some_tokens

TINY = Case(3, 1, 1, 16, 32, (8, 16))
BATCHES = {
    "decode": Case(32, 1, 8, 16, 4096, (1024, 256, 256)),
    "prefill": Case(2100, 1, 3, 64, 1024, (512, 264)),
    "strided": Case(20, 1, 3, 24, 1027, (131,) * 5),
}
MAX_PARTS = 8

each_op = pytest.mark.parametrize("op", ["shrink", "expand", "apply"])
each_batch = pytest.mark.parametrize("case", BATCHES.values(), ids=list(BATCHES))
kernels_only = pytest.mark.backends("cuda", "triton")


@pytest.mark.gpu
@each_op
@each_batch
@kernels_only
def test_repeats_give_the_same_bits(op, case, backend, device):
    inputs, name = mixed_inputs(case, device), lora.output_name(op)
    step = make_step(op, backend, inputs)
    harness.assert_repeatable(lambda out: step(**{**inputs, name: out}), {"out": inputs[name]})


@each_op
@kernels_only
@pytest.mark.parametrize(
    "case",
    [
        Case(33, 1, 1, 16, 1024, (8,)),
        pytest.param(Case(2100, 1, 4, 16, 4096, (1024, 264)), marks=pytest.mark.gpu),
        pytest.param(Case(2100, 1, 2, 32, 14336, (512,)), marks=pytest.mark.gpu),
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


@kernels_only
def test_the_batch_invariant_mode_is_right(backend, device):
    case = BATCHES["prefill"] if harness.ON_GPU else TINY._replace(depth=1024)
    with harness.batch_invariant():
        lora.assert_right(mixed_inputs(case, device), backend)


@pytest.mark.gpu
@each_op
@each_batch
@kernels_only
def test_a_graph_captured_with_no_adapter_replays_with_many(op, case, backend, device):
    idle = mixed_inputs(case, device, ids=[-1] * case.tokens)
    mixed, alike = (mixed_inputs(case, device, ids=ids) for ids in _two_batches(case))
    alike["ranks"], alike["scale"] = alike["ranks"].flip(1), -alike["scale"]
    harness.assert_graph_replays(make_step(op, backend, idle), idle, mixed, alike)


def _two_batches(case):
    return torch.randint(-1, case.adapters, (case.tokens,)), [case.adapters - 1] * case.tokens


@pytest.mark.gpu
@kernels_only
def test_a_graph_sees_an_update_made_outside_it(backend, device):
    case = BATCHES["decode"]
    inputs = mixed_inputs(case, device)
    plan, y = lora.make_plan(inputs), inputs["y"].clone()
    plan.update(inputs["ids"])
    replay = harness.replay_of(lambda: lora.call("apply", backend, plan, **{**inputs, "y": y}))
    for ids in _two_batches(case):
        inputs["ids"] = lora.indices(ids, device)
        y.copy_(inputs["y"])
        plan.update(inputs["ids"])
        replay()
        harness.assert_same_bits(y, result("apply", backend, inputs))


@pytest.mark.gpu
@each_op
@kernels_only
def test_no_sync_and_the_current_stream(op, backend, device):
    inputs = mixed_inputs(BATCHES["decode"], device)
    harness.assert_never_syncs(make_step(op, backend, inputs), inputs)
    harness.assert_follows_stream(make_step(op, backend, inputs), inputs)
    harness.assert_runs_in_a_new_thread(make_step(op, backend, inputs), inputs)


@pytest.mark.gpu
@each_op
@kernels_only
def test_an_op_may_be_a_threads_first_call(op, backend, device):
    inputs = mixed_inputs(BATCHES["decode"], device)
    plan = lora.make_plan(inputs)
    plan.update(inputs["ids"])
    harness.assert_runs_in_a_new_thread(partial(lora.call, op, backend, plan), inputs)


@pytest.mark.gpu
@each_op
@each_batch
@kernels_only
def test_scratch_is_at_most_the_intermediate_times_its_split(op, case, backend, device):
    inputs = mixed_inputs(case, device)
    most = 0 if op == "expand" else MAX_PARTS * inputs["hidden"].nbytes
    assert harness.scratch_bytes(make_step(op, backend, inputs), inputs) <= most


@pytest.mark.gpu
@kernels_only
def test_nothing_compiles_after_warmup(backend, device):
    inputs = mixed_inputs(Case(300, 1, 2, 16, 1024, (256,)), device)
    plan = lora.make_plan(inputs)

    def step(tokens):
        own = some_tokens(inputs, slice(tokens))
        plan.update(own["ids"])
        for op in lora.OPS:
            lora.call(op, backend, plan, **own)

    tilewright.warmup(step, 300)
    with harness.count_compilations() as compiled:
        for tokens in range(1, 301):
            step(tokens)
    assert not compiled


@each_op
def test_opcheck(op, backend, device):
    inputs = mixed_inputs(TINY, device)
    plan = lora.make_plan(inputs)
    lora.update(plan, inputs["ids"])
    harness.assert_opcheck(lambda **inputs: lora.call(op, backend, plan, **inputs), inputs)


@pytest.mark.parametrize("sorter", ["torch", "triton"])
def test_opcheck_of_the_update(sorter, device):
    plan, ids = tilewright.LoraPlan(2, 4, device), lora.indices([1, -1, 0], device)
    harness.assert_opcheck(lambda ids: plan.update(ids, backend=sorter), {"ids": ids})


def _make_layer(backend, inputs):
    """A step that calls every op, and writes through a view."""
    plan = lora.make_plan(inputs, spare_tokens=8)

    def layer(**inputs):
        lora.update(plan, inputs["ids"])
        for op in ("shrink", "expand", "apply"):
            lora.call(op, backend, plan, **{**inputs, "y": inputs["y"][:, :-8]})

    return layer


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "ranks": None}], ids=["tensors", "plain"])
def test_torch_compile_at_several_token_counts(options, backend, device):
    batches = [mixed_inputs(TINY._replace(sequences=n), device, **options) for n in (3, 2, 5)]
    harness.assert_compiles_whole(_make_layer(backend, batches[0]), *batches)


@pytest.mark.usefixtures("plain_inductor")
def test_torch_compile_with_inductor(backend, device):
    inputs = mixed_inputs(TINY, device)
    harness.assert_compiles_whole(_make_layer(backend, inputs), inputs, compiler="inductor")
