"""Which form `cuda` gives `lora_linear`, and that each is right in every tile that it may take."""

import random

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from kernels.lora.cases import Case
from tests import harness
from tests.harness.hopper import H200
from tests.lora import linear_support as linear
from tests.lora import support as lora
from tilewright._runtime.backend import Unavailable
from tilewright.ops.gemm.cuda import tuning
from tilewright.ops.gemm.cuda.problem import Matrix, Problem
from tilewright.ops.lora.cuda.config import UNLIMITED, Work
from tilewright.ops.lora.linear.api import LINEAR
from tilewright.ops.lora.linear.cuda import config, launch

on_cuda = pytest.mark.backends("cuda")


def choose(case, num_sms=132):
    n = sum(case.widths)
    operand, out = (Matrix("bf16", 0, stride, 1, True) for stride in (case.k, n))
    problem = Problem(1, case.tokens, n, case.k, operand, operand, out, out, (0, 0), "f32", False)
    work = Work(case.tokens, case.adapters, case.k, n, case.rank, len(case.widths))
    return config.choose(work, problem, H200._replace(num_sms=num_sms))


def test_the_suites_reach_every_form():
    forms = {name: choose(case) for name, case in linear.FUSED.items()}
    assert forms["one_token"].op == forms["decode"].op == "linear_add"
    assert forms["prefill"].op == "linear_expand" and not forms["prefill"].expands
    assert forms["scattered_prefill"].expands
    assert choose(linear.ON_GPU["wide_decode"]) is None


@hypothesis.settings(max_examples=60)
@hypothesis.given(
    st.integers(1, 64) | st.integers(65, 40_000),
    st.sampled_from([1, 2, 3, 16, 64, 65]),
    st.sampled_from([8, 16, 64, 128]),
    st.sampled_from([64, 4096, 28672]),
    st.sampled_from([(8,), (4096, 1024, 1024), (262_144,)]),
    st.sampled_from([16, 132]),
)
def test_just_one_kernel_expands_any_plan(tokens, slots, rank, k, widths, num_sms):
    fused = choose(Case(tokens, 1, slots, rank, k, widths), num_sms)
    hypothesis.assume(fused)
    assert not fused.choice.problem.is_transposed
    if fused.op == "linear_add":
        assert [one.variant for one in fused.ahead] == ["decode_leading"]
        assert not fused.expands
    else:
        assert {one.variant for one in fused.ahead} <= {"decode", "prefill_shrink"}
        assert {one.step.predicate.spread for one in fused.ahead} == {0}
        spreads = {one.step.predicate.spread for one in fused.expands}
        assert (spreads or {UNLIMITED}) == {fused.unfused_spread}


@pytest.mark.parametrize("case", [linear.SMALL, Case(800, 1, 1, 8, 8, (8,))], ids=str)
def test_cuda_waits_for_no_gemm_to_be_built(case, device, monkeypatch):
    def not_built():
        raise Unavailable("run the build")

    monkeypatch.setattr(launch, "require_hopper", lambda device: None)
    monkeypatch.setattr(launch.library, "prebuilt", not_built)
    monkeypatch.setattr(LINEAR, "_launches", {})
    with pytest.raises(ValueError, match=r"lora_linear: the cuda back end .* run the build"):
        linear.result("cuda", linear.make_inputs(case, device))


@pytest.fixture
def in_any_tile(monkeypatch):
    """A function that holds the op to the oracle in several of the tiles that its form allows."""

    def check(inputs, op, tries):
        def choose_at_random(*arguments):
            forms.append(real(*arguments))
            return forms[-1]

        real, forms, pick = config.choose, [], random.Random(0).choice
        monkeypatch.setattr(config, "choose", choose_at_random)
        for schedule in ("persistent", "swap_ab") * tries:

            def any_of(choices, _, schedule=schedule):
                return pick([c for c in choices if c.kernel.schedule == schedule] or choices)

            monkeypatch.setattr(tuning, "fastest", any_of)
            monkeypatch.setattr(LINEAR, "_launches", {})
            linear.assert_right("cuda", inputs | {"out": torch.full_like(inputs["out"], lora.NAN)})
        assert {form.op for form in forms} == {op}

    return check


@on_cuda
@harness.gpu_kernels
@pytest.mark.parametrize("tokens", [1, 16, 17, 33, 64])
@pytest.mark.parametrize(("rank", "slots"), [(8, 70), (16, 5), (24, 9), (64, 3)])
@pytest.mark.parametrize(("k", "widths"), [(200, (8, 520, 8, 1000)), (2048, (20_000,))])
def test_adding(k, widths, rank, slots, tokens, backend, device, in_any_tile, monkeypatch):
    monkeypatch.setattr(config, "_is_light", lambda *_: True)
    inputs = linear.make_inputs(Case(tokens, 1, slots, rank, k, widths), device)
    in_any_tile(lora.poisoned_adapters(inputs), "linear_add", 3)


@on_cuda
@harness.gpu_kernels
@pytest.mark.parametrize("in_runs", [False, True])
@pytest.mark.parametrize(("rank", "slots"), [(8, 64), (16, 1), (40, 33), (136, 5)])
@pytest.mark.parametrize(("k", "widths"), [(64, (8, 520, 8, 1000)), (1000, (3000, 3000))])
def test_expanding(k, widths, rank, slots, in_runs, backend, device, in_any_tile, monkeypatch):
    monkeypatch.setattr(config, "_MAX_ADAPTERS_OF_A_RUN", slots)
    case = Case(1500, 1, slots, rank, k, widths)
    ids = {"ids": linear.ids_in_runs(case)} if in_runs else {}
    ranks = (torch.arange(slots) * 4 + torch.tensor([8, 0, 3, 21])[: len(widths), None]) % (
        rank + 1
    )
    inputs = linear.make_inputs(case, device, ranks=lora.indices(ranks, device), **ids)
    inputs = lora.poisoned_adapters(inputs)
    in_any_tile(inputs, "linear_expand", 4)


@on_cuda
@harness.gpu_kernels
@pytest.mark.sanitizer
@pytest.mark.parametrize(("tokens", "op"), [(20, "linear_add"), (770, "linear_expand")])
def test_a_few_small_tiles(tokens, op, backend, device, in_any_tile):
    inputs = linear.make_inputs(Case(tokens, 1, 2, 16, 520, (264, 72)), device)
    in_any_tile(lora.poisoned_adapters(inputs), op, 2)


@on_cuda
@harness.gpu_kernels
def test_a_graph_follows_its_plan_into_the_gemm_and_out(backend, device):
    case = Case(1024, 1, 8, 16, 512, (1024, 264))
    inputs = lora.poisoned_adapters(linear.make_inputs(case, device))
    plan, graph = lora.make_plan(inputs), torch.cuda.CUDAGraph()
    plan.update(inputs["ids"])
    linear.call(backend, plan, **lora.as_given(inputs))
    with torch.cuda.graph(graph):
        linear.call(backend, plan, **lora.as_given(inputs))

    tokens, edge = torch.arange(1024, device=device), choose(case).unfused_spread
    for spread in (8, edge - 1, edge, 64, 9):
        run, place = tokens // 128, tokens % 128
        ids = (place % (spread // 8 + (run < spread % 8)) + run) % 8
        plan.update(ids)
        graph.replay()
        linear.assert_matches(inputs["out"], inputs | {"ids": ids})
