"""`sort_by_expert` gives the oracle's integers, and `combine_experts` its sums."""

# ruff: noqa: RUF012
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright
from kernels.gemm import experts_reference as reference
from kernels.gemm.cases import FP16
from kernels.gemm.experts_cases import Case, route
from tests import harness
from tests.gemm.support import on_gpu
from tests.harness.contract import LONG, Contract


def sort_inputs(case, device, seed=0):
    inputs = route(case, torch.Generator(device).manual_seed(seed))
    pairs = inputs["topk_ids"]
    shapes = {"offsets": [case.experts + 1], "gather": [pairs.numel()], "places": pairs.shape}
    stale = {name: pairs.new_full(shape, 7) for name, shape in shapes.items()}
    return inputs | stale | {"num_experts": case.experts}


def assert_sorted(inputs, backend):
    __tracebackhide__ = True
    given = inputs["topk_ids"], inputs["num_experts"], inputs.get("expert_map")
    got = tilewright.sort_by_expert(**inputs, backend=backend)
    harness.assert_same_bits(got, reference.sort_by_expert(*given))


def combine_inputs(case, device, seed=0):
    """Where no place points, and in the weights of padding, there is NaN."""
    generator = torch.Generator(device).manual_seed(seed)
    offsets, _, places = reference.sort_by_expert(
        num_experts=case.experts, **route(case, generator)
    )
    parts = torch.randn(places.numel(), case.hidden, generator=generator, device=device)
    weights = torch.randn(places.shape, generator=generator, device=device)
    parts[offsets[-1] :], weights[places < 0] = torch.nan, torch.nan
    out = torch.full((case.tokens, case.hidden), torch.nan, dtype=case.dtype, device=device)
    return {"parts": parts.to(case.dtype), "places": places, "weights": weights, "out": out}


def assert_combined(inputs, backend):
    __tracebackhide__ = True
    terms = reference.weighted_parts(inputs["parts"], inputs["places"], inputs["weights"])
    got, expected = tilewright.combine_experts(**inputs, backend=backend), terms.sum(1)
    rounding = (
        torch.finfo(got.dtype).eps / 2 * expected.abs().clamp_min(torch.finfo(got.dtype).tiny)
    )
    harness.assert_within(got, expected, rounding + terms.shape[1] * 2**-23 * terms.abs().sum(1))


class TestSortByExpert(Contract):
    op, written, indices = "sort_by_expert", ("offsets", "gather", "places"), ("topk_ids",)
    sample, long_sample = Case(5, ranks=2), Case(LONG, 16, 8)
    on_gpu = {"prefill": Case(4096, 128, 8)}
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, 0) for name in ("topk_ids", "expert_map", *written)] + [("places", 1)]
    make_inputs = staticmethod(sort_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | dict.fromkeys(self.written) | {"topk_ids": inputs["topk_ids"][tokens]}

    def check(self, backend, inputs):
        assert_sorted(inputs, backend)


class TestCombineExperts(Contract):
    op, written, indices = "combine_experts", ("out",), ("places",)
    aligned_on_cuda = lone_views = ("parts", "out")
    sample, long_sample = Case(5, hidden=24), Case(LONG, 16, 8)
    on_gpu = {"prefill": Case(1000, 16, 8, 2048, ranks=2)}
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, 0) for name in ("parts", "places", "weights", "out")] + [("weights", 1)]
    make_inputs = staticmethod(combine_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in ("places", "weights", "out")}

    def check(self, backend, inputs):
        assert_combined(inputs, backend)


@pytest.mark.parametrize(
    "case",
    [
        Case(0),
        Case(3, top_k=0),
        Case(3, 0, 0),
        Case(1, 8, 8),
        Case(600, 2, 3, ranks=3),
        *(
            pytest.param(case, marks=[pytest.mark.gpu, pytest.mark.sanitizer])
            for case in (Case(1, 512, 10), Case(32, 128, 8), Case(33, 32, 8, ranks=8))
        ),
        pytest.param(Case(257, 1536, 8), marks=[pytest.mark.gpu, pytest.mark.sanitizer]),
        on_gpu(Case(5000, 1, 1)),
        on_gpu(Case(16384, 512, 10)),
        on_gpu(Case(70001, 32, 3, ranks=8)),
    ],
    ids=str,
)
def test_the_sort_is_stable(case, backend, device):
    assert_sorted(sort_inputs(case, device), backend)


def test_an_empty_map_makes_every_id_padding(backend, device):
    ids = torch.tensor([[0, 1]], device=device)
    assert_sorted({"topk_ids": ids, "num_experts": 2, "expert_map": ids.new_empty(0)}, backend)


@given(data=st.data(), experts=st.integers(0, 4), is_mapped=st.booleans())
def test_any_id_out_of_range_is_padding(data, experts, is_mapped, backend, device):
    ids = st.integers(-2, 6) | st.sampled_from([2**32, 2**32 + 1, -(2**32), 2**62])
    pairs, mapping = data.draw(st.lists(st.tuples(ids, ids, ids))), data.draw(st.lists(ids))
    inputs = {"topk_ids": torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 3)}
    if is_mapped:
        inputs["expert_map"] = torch.tensor(mapping, dtype=torch.int64, device=device)
    assert_sorted(inputs | {"num_experts": experts}, backend)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case(0),
        Case(3, top_k=0),
        Case(3, hidden=0),
        Case(5, 8, 10, 1032, ranks=3),
        Case(3, 40, 35, 8, dtype=FP16),
    ],
    ids=str,
)
def test_sums_leave_out_padding(case, backend, device):
    inputs = combine_inputs(case, device)
    assert_combined(inputs, backend)
    beyond = torch.where(inputs["places"] < 0, 2**32, inputs["places"].long())
    assert_combined(inputs | {"places": beyond, "weights": None, "out": None}, backend)


def test_checked_indices_raise(device):
    ids, parts = torch.tensor([[0, 3]], device=device), torch.ones(3, 8, device=device).half()
    with harness.check_indices():
        with pytest.raises(ValueError, match=r"topk_ids must be -1 or in \[0, 3\), got 3"):
            tilewright.sort_by_expert(ids, 3)
        with pytest.raises(ValueError, match=r"expert_map must be -1 or in \[0, 2\), got 2"):
            tilewright.sort_by_expert(ids, 2, expert_map=torch.arange(4, device=device))
        with pytest.raises(ValueError, match=r"places must be -1 or in \[0, 3\), got 3"):
            tilewright.combine_experts(parts, ids)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"topk_ids": torch.ones(4).int()}, ValueError, r"topk_ids must be of shape \[tokens,"),
        ({"topk_ids": torch.ones(4, 2)}, TypeError, "topk_ids must be torch.int32 or"),
        ({"num_experts": -1}, ValueError, "num_experts must be at least 0"),
        ({"offsets": torch.ones(3).int()}, ValueError, r"offsets must be of shape \[4\]"),
        ({"gather": torch.ones(8).long()}, TypeError, "gather must be torch.int32"),
    ],
)
def test_the_sort_refuses_bad_input(change, error, message):
    with pytest.raises(error, match=f"^sort_by_expert: {message}"):
        tilewright.sort_by_expert(**{"topk_ids": torch.ones(4, 2).int(), "num_experts": 3} | change)
