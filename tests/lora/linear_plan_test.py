"""`lora_linear` under an idle plan or one of another length: other rows get the bare layer."""

from functools import partial

import pytest
import torch

import tilewright
from tests import harness
from tests.lora import linear_support as linear
from tests.lora import support as lora
from tests.lora.linear_support import SMALL, each_case, make_inputs


def elastic_plan(case, device):
    return tilewright.LoraPlan(case.adapters, 3 * case.tokens + 200, device, elastic=True)


def as_served(inputs, ids):
    """The inputs with these ids, cut or padded to their own length."""
    padding = (0, len(inputs["x"]) - len(ids))
    return inputs | {"ids": torch.nn.functional.pad(ids, padding, value=-1)}


def updates(case, device):
    """Longer and shorter than the case, with the adapters scattered and in runs."""
    longest = 3 * case.tokens + 200 * harness.ON_GPU
    for turn, count in enumerate((longest, case.tokens - 1, case.tokens + 1, case.tokens // 2, 0)):
        ids = torch.randint(-1, case.adapters, (count,), device=device)
        yield ids.sort(descending=True).values if turn % 3 == 2 else ids


@each_case(linear.ON_GPU)
def test_an_elastic_plan_serves_the_tokens_that_both_have(case, backend, device):
    inputs, plan = make_inputs(case, device), elastic_plan(case, device)
    with harness.among_guards(inputs, ["out"]) as placed:
        for ids in updates(case, device):
            lora.update(plan, ids)
            placed["out"].fill_(lora.NAN)
            linear.assert_matches(linear.call(backend, plan, **placed), as_served(inputs, ids))


@harness.gpu_kernels
@pytest.mark.parametrize("invariant", [False, True])
@each_case(linear.ON_GPU)
def test_a_replay_follows_updates_of_any_length(case, invariant, backend, device):
    inputs = make_inputs(case, device)
    plan = lora.make_plan(inputs, spare_tokens=2 * case.tokens + 200)
    plan.update(torch.full_like(inputs["ids"], -1))
    with harness.batch_invariant(invariant), harness.among_guards(inputs, ["out"]) as placed:
        replay = harness.replay_of(partial(linear.call, backend, plan, **placed))
        for ids in updates(case, device):
            plan.update(ids)
            placed["out"].fill_(lora.NAN)
            replay()
            linear.assert_matches(placed["out"], as_served(inputs, ids))
            harness.assert_same_bits(placed["out"], linear.result(backend, as_served(inputs, ids)))


@each_case(linear.ON_GPU)
@pytest.mark.parametrize("given", [False, True], ids=["new", "out"])
def test_an_idle_plan_gives_the_bare_layer_until_the_next_update(given, case, backend, device):
    inputs, plan = make_inputs(case, device), elastic_plan(case, device)
    for idle in (False, True, False):
        plan.update(inputs["ids"], idle=idle, backend=None if harness.ON_GPU else "torch")
        out = inputs["out"].fill_(lora.NAN) if given else None
        y = linear.call(backend, plan, **inputs | {"out": out})
        assert y is out or not given
        linear.assert_matches(y, as_served(inputs, inputs["ids"][: 0 if idle else None]))


@harness.kernels_only
@each_case(linear.ON_GPU)
def test_the_base_models_invariant_bits_do_not_depend_on_idling(case, backend, device):
    inputs, plan, results = make_inputs(case, device, out=None), elastic_plan(case, device), []
    inputs["ids"][0] = -1
    with harness.batch_invariant():
        for idle in (False, True):
            plan.update(inputs["ids"], idle=idle, backend="torch")
            results.append(linear.call(backend, plan, **inputs)[inputs["ids"] < 0])
    harness.assert_same_bits(*results)


def test_a_plan_that_was_never_updated_gives_the_bare_layer(backend, device):
    inputs = make_inputs(SMALL, device)
    y = linear.call(backend, elastic_plan(SMALL, device), **inputs)
    linear.assert_matches(y, as_served(inputs, inputs["ids"][:0]))


def test_an_idle_plan_does_not_excuse_a_bad_layer(backend, device):
    inputs, plan = make_inputs(SMALL, device), elastic_plan(SMALL, device)
    plan.update(inputs["ids"], idle=True, backend="torch")
    inputs["weight"] = inputs["weight"][:, :56]
    step = partial(linear.call, backend, plan)
    harness.assert_refused(step, inputs, ValueError, "^lora_linear: weight must be")


@pytest.mark.parametrize("first", [False, True], ids=["traced_busy", "traced_idle"])
def test_one_trace_serves_idle_and_busy_steps(first, backend, device):
    inputs, plan = make_inputs(SMALL, device, out=None), elastic_plan(SMALL, device)
    torch.compiler.reset()
    layer = torch.compile(
        lambda: linear.call(backend, plan, **inputs), fullgraph=True, backend="aot_eager"
    )
    for idle, count in ((first, 7), (not first, 4), (first, 5)):
        ids = inputs["ids"][:count]
        plan.update(ids, idle=idle, backend="torch")
        with torch._dynamo.config.patch(error_on_recompile=True):
            linear.assert_matches(layer(), as_served(inputs, ids[: 0 if idle else None]))


@harness.gpu_kernels
def test_a_graph_captured_while_idle_holds_the_bare_layer(backend, device):
    case = linear.FUSED["decode"]
    inputs, plan = make_inputs(case, device), elastic_plan(case, device)
    plan.update(inputs["ids"], idle=True)
    replay = harness.replay_of(partial(linear.call, backend, plan, **inputs))
    plan.update(inputs["ids"])
    inputs["x"].normal_()
    replay()
    linear.assert_matches(inputs["out"], as_served(inputs, inputs["ids"][:0]))


@pytest.mark.parametrize("name", ["bias", "out", "backend"])
def test_an_idle_plan_refuses_what_a_busy_one_would(name, device):
    inputs = linear.make_inputs(linear.SMALL, device)
    plan = tilewright.LoraPlan(linear.SMALL.adapters, linear.SMALL.tokens, device, elastic=True)
    plan.update(torch.full_like(inputs["ids"], -1), idle=True)
    wrong = {"backend": "fast"} if name == "backend" else {name: inputs[name].float()}
    with pytest.raises((TypeError, ValueError), match=f"lora_linear: {name} must be"):
        linear.call(plan=plan, **{"backend": None} | inputs | wrong)
