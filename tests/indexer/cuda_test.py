"""The edges of the prolog's CUDA kernels, and what they leave to Triton."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright
from kernels.indexer import cases, checks, fp8, reference
from kernels.indexer.inputs import Case, make_inputs
from tests import harness
from tests.indexer import support
from tests.indexer.support import CACHES, assert_prolog_right, pack, prolog_step, run_prolog
from tilewright._runtime import native
from tilewright._runtime.backend import Declined
from tilewright.ops.indexer import api
from tilewright.ops.indexer.cuda import launch, schedule

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]


@pytest.fixture
def follow(monkeypatch):
    """Makes the calls that come after it follow one plan."""

    def set_plan(plan):
        monkeypatch.setattr(schedule, "choose", lambda *_, **__: plan)
        monkeypatch.setattr(api.PROLOG, "_launches", {})

    return set_plan


@pytest.fixture
def keep_to_general_kernels(monkeypatch):
    """Makes the calls that come after it take them, however few their tokens."""

    def keep():
        monkeypatch.setattr(launch, "_FEW_TOKENS", 0)
        monkeypatch.setattr(api.PROLOG, "_launches", {})

    return keep


@pytest.mark.parametrize("tokens", [1, 16, 17, 32, 33, 65, 129, 513, 1500, 4099])
@pytest.mark.parametrize("model", [cases.DEEPSEEK, cases.GLM5], ids=["deepseek", "glm5"])
def test_the_models_at_odd_token_counts(model, tokens, backend, device):
    assert_prolog_right(make_inputs(replace(model, tokens=tokens), device), backend)


def test_more_key_units_than_blocks(backend, device):
    assert_prolog_right(make_inputs(Case(65537, hidden=16, rank=16), device), backend)


def test_random_calls(backend, device):
    served = st.builds(
        Case,
        tokens=st.integers(1, 300),
        hidden=st.integers(1, 100).map(lambda vectors: 8 * vectors),
        rank=st.integers(1, 70).map(lambda vectors: 16 * vectors),
        heads=st.integers(1, 64),
        page=st.integers(1, 20),
        blocks=st.none() | st.integers(0, 3),
        hadamard=st.sampled_from(["dense", None]),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        is_neox=st.booleans(),
    )

    @support.examples(backend, 40)
    @given(case=served, seed=st.integers(0, 999))
    def check(case, seed):
        assert_prolog_right(make_inputs(case, device, seed), backend)

    check()


@pytest.mark.sanitizer
@pytest.mark.parametrize("num_sms", [2, 20])
def test_plans_that_are_batch_invariant_give_the_same_bits(num_sms, follow, backend, device):
    """On few SMs, a block has many units, and goes round both rings."""
    case = Case(131, hidden=520, rank=272, heads=5)
    inputs, work = make_inputs(case, device), schedule.Work(131, 520, 272, 5)
    expected = None
    for plan in schedule.candidates(work, num_sms, invariant=True):
        follow(plan)
        expected = expected or assert_prolog_right(inputs, backend)
        harness.assert_same_bits(run_prolog(inputs, backend), expected)


@pytest.mark.sanitizer
@pytest.mark.parametrize("operands", [fp8.E4M3, torch.bfloat16], ids=["e4m3", "bf16"])
@pytest.mark.parametrize("num_sms", [2, 20])
def test_so_do_those_of_the_fp8_format(num_sms, operands, follow, backend, device):
    """There, early blocks also owe the head weights of many units."""
    inputs = fp8.make_inputs(fp8.Case(Case(131, hidden=520, rank=656, heads=9), operands), device)
    expected = None
    plans = schedule.candidates(schedule.Work(131, 520, 656, 9), num_sms, invariant=True)
    for (keys, queries), pipelines in itertools.product(plans, (1, 2)):
        follow(schedule.Plan(keys, queries._replace(pipelines=pipelines)))
        expected = expected or support.assert_fp8_right(inputs, backend)
        harness.assert_same_bits(support.run_fp8(inputs, backend), expected)


def test_a_consumer_may_be_far_ahead_of_the_head_weights(follow, backend, device):
    """Further than the barriers that tell its progress reach."""
    inputs = fp8.make_inputs(fp8.Case(Case(2100, heads=17), whole=True), device)
    follow(schedule.choose(schedule.Work(2100, 128, 128, 17, True), 2, invariant=False))
    support.assert_fp8_right(inputs, backend, exact_sums=True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", ["dense", "no_hadamard", "interleaved"])
def test_both_pairs_of_kernels_serve_a_few_tokens(name, keep_to_general_kernels, backend, device):
    inputs = make_inputs(cases.PATHS[name], device)
    assert_prolog_right(inputs, backend)
    with harness.batch_invariant():
        few = assert_prolog_right(inputs, backend)
        keep_to_general_kernels()
        harness.assert_same_bits(run_prolog(inputs, backend), few)


@pytest.mark.parametrize("is_fp8", [False, True], ids=["int8", "e4m3"])
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(Case(5, hidden=520, rank=1040, heads=3), marks=pytest.mark.sanitizer),
        pytest.param(Case(17, hidden=4104, rank=528, heads=17), marks=pytest.mark.sanitizer),
        Case(32, hidden=1 << 14, rank=4096, heads=9, is_neox=False),
        Case(3, rank=4112, hadamard=None),
        replace(cases.DEEPSEEK, tokens=32),
        replace(cases.GLM5, tokens=16, hadamard=None),
    ],
    ids=["short", "odd", "longest_chain", "too_long_to_chain", "deepseek", "glm5"],
)
def test_both_pairs_agree_in_batch_invariant_mode(
    sizes, is_fp8, keep_to_general_kernels, backend, device
):
    inputs = fp8.make_inputs(fp8.Case(sizes), device) if is_fp8 else make_inputs(sizes, device)
    run = support.run_fp8 if is_fp8 else run_prolog
    with harness.batch_invariant():
        few = run(inputs, backend)
        keep_to_general_kernels()
        harness.assert_same_bits(few, run(inputs, backend))


def test_every_split_of_k(follow, backend, device):
    inputs = make_inputs(Case(70, hidden=31 * 256, heads=33), device)
    expected = reference.indexer_prolog(**inputs)
    plans = schedule.candidates(schedule.Work(70, 31 * 256, 128, 33), 132, invariant=False)
    for plan in {plan.keys.parts: plan for plan in plans}.values():
        follow(plan)
        checks.check_prolog(run_prolog(inputs, backend), expected, inputs["slots"])


def test_slow_first_touches_of_the_outputs_change_nothing(backend, device):
    """Stores to fresh memory hold up a block's other accesses, which shows a missing fence."""
    inputs = make_inputs(replace(cases.GLM5, tokens=4099), device)
    inputs["w"] = pack(inputs["w"], backend)
    expected = tilewright.indexer_prolog(**inputs, backend=backend)
    for _ in range(30):
        torch.cuda.empty_cache()
        harness.assert_same_bits(tilewright.indexer_prolog(**inputs, backend=backend), expected)


def test_tokens_may_share_their_angles(backend, inputs):
    inputs |= {name: inputs[name][:1].expand(5, -1) for name in ("cos", "sin")}
    expected = reference.indexer_prolog(**inputs)
    got = reference.Written(*prolog_step(backend)(**inputs), *(inputs[name] for name in CACHES))
    checks.check_prolog(got, expected, inputs["slots"])


@pytest.mark.parametrize("tokens", [8, 40])
def test_a_call_waits_for_the_one_that_writes_its_input(tokens, backend, device):
    """Each call's queries are the next one's `q_norm`, and a graph leaves no gap between them."""
    inputs = make_inputs(Case(tokens, hidden=7168, rank=2048, heads=16), device)
    w, first = pack(inputs.pop("w"), backend), inputs.pop("q_norm")

    def chain(after_each):
        q = first
        for _ in range(8):
            q = tilewright.indexer_prolog(**inputs, q_norm=q.flatten(1), w=w, backend=backend)[0]
            after_each()
        return q

    harness.assert_chain_keeps_its_order(chain, {})


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Case(head_dim=64), "1 to 64 heads of 128 values, and got 2 of 64"),
        (Case(heads=65), "and got 65 of 128"),
        (Case(hidden=100), "a hidden size that is a multiple of 8 .* got 100"),
        (Case(rank=0), "a rank that is a multiple of 16 .* got 0"),
    ],
)
def test_other_sizes_are_packed_for_triton(case, reason, backend, device):
    w = make_inputs(case, device)["w"]
    with pytest.raises(ValueError, match=reason):
        pack(w, backend)
    assert pack(w, None).layout == "triton"


def test_triton_takes_the_calls_that_are_declined(backend, device):
    inputs = make_inputs(Case(rope=32), device)
    harness.assert_refused(prolog_step(backend), inputs, ValueError, "on 64 values, and got 32")
    assert pack(inputs["w"], None).layout == backend
    harness.assert_same_bits(run_prolog(inputs, None), assert_prolog_right(inputs, "triton"))


def test_weights_are_packed_for_triton_with_no_compiler(backend, device, monkeypatch):
    def decline(family):
        raise Declined("no nvcc was found")

    w = make_inputs(Case(), device)["w"]
    expected = pack(w, backend).packed
    monkeypatch.setattr(native, "load", decline)
    assert pack(w, None).layout == "triton"
    harness.assert_same_bits(pack(w, None).packed, expected)
