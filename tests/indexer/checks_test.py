"""The checks refuse the wrong results that looser tolerances let through."""

import pytest
import torch

from kernels.indexer import checks, plain, reference
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from kernels.workload import relative_error


@pytest.fixture
def inputs(device):
    return make_inputs(Case(64, heads=4), device)


def assert_fails(got, inputs, message):
    with pytest.raises(AssertionError, match=message):
        checks.check_prolog(got, reference.indexer_prolog(**inputs), inputs["slots"])


@pytest.mark.parametrize("skipped", range(7))
def test_each_rounding_counts(skipped, inputs, monkeypatch):
    steps, project = iter(range(7)), reference.project

    def rounded(x):
        return x if next(steps) == skipped else reference.to_bf16(x)

    with monkeypatch.context() as patch:
        patch.setattr(reference, "project", lambda *a, **kw: project(*a, **kw, rounded=rounded))
        got = reference.indexer_prolog(**inputs)
    assert_fails(got, inputs, "off")


def test_truncated_codes(inputs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "round", torch.Tensor.trunc)
        got = reference.indexer_prolog(**inputs)
    assert_fails(got, inputs, "codes off by one")


def test_one_code_of_the_wrong_sign(inputs):
    got = reference.indexer_prolog(**inputs)
    got.q[tuple((got.q == 64).nonzero()[0])] = -64
    assert_fails(got, inputs, "off by up to 128")


@pytest.mark.parametrize("factor", [1.02, torch.nan])
@pytest.mark.parametrize("name", ["q_scale", "head_weights"])
def test_one_value_far_off(name, factor, inputs):
    got = reference.indexer_prolog(**inputs)
    getattr(got, name)[0, 0] *= factor
    assert_fails(got, inputs, "over a bf16 step off")


def test_a_write_outside_the_slots(inputs):
    free = min(set(range(65)) - set(inputs["slots"].tolist()))
    got = reference.indexer_prolog(**inputs)
    got.k_cache.flatten(0, 1)[free, 0, 0] ^= 1
    assert_fails(got, inputs, "outside the slots")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row: row.flip(0), "does not ascend"),
        (lambda row: torch.arange(16), "leaves one of"),
        (lambda row: torch.arange(53, 69), "cannot see"),
    ],
)
def test_a_wrong_selection(spoil, message, device):
    inputs = make_search(Search(), device)
    indices = reference.indexer_topk(**inputs)
    checks.check_selection(indices, inputs)
    indices[0] = spoil(indices[0])
    with pytest.raises(AssertionError, match=message):
        checks.check_selection(indices, inputs)


def test_the_benchmarks_compare_with_the_same_functions(device):
    inputs = make_inputs(Case(), device)
    expected = reference.indexer_prolog(**inputs)
    assert relative_error(plain.prolog(inputs), expected) < 3e-3
    search = Search(((40, 128), (1, 128)))
    inputs = make_search(search, device)
    checks.check_selection(plain.topk(search, inputs), inputs)
