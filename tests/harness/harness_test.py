"""Each shared check fails on the fault that it is there for."""

import itertools

import pytest
import torch

from tests import harness
from tests.harness import settings

NAN = float("nan")


def test_bits_tell_zeros_apart_and_match_nan():
    harness.assert_same_bits({"y": torch.tensor([NAN])}, {"y": torch.tensor([NAN])})
    with pytest.raises(AssertionError, match=r"\['y'\] has other bits"):
        harness.assert_same_bits({"y": torch.tensor([0.0])}, {"y": torch.tensor([-0.0])})


@pytest.mark.parametrize(("got", "expected"), [(1.2, 1), (NAN, 1), (1, NAN), (1, float("inf"))])
def test_a_bound_is_enforced(got, expected):
    got, expected = torch.tensor([got]), torch.tensor([expected])
    with pytest.raises(AssertionError, match="past its bound"):
        harness.assert_within(got, expected, 0.1 * expected.abs())


@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_guards_catch_a_stray_write(layout, device):
    guards, tensor = harness.Guards(), torch.randn(2, 3, 8, device=device)
    view = guards.place(tensor, layout, written=True)
    harness.assert_same_bits(view, tensor)
    view.zero_()
    guards.assert_intact()
    view.as_strided((1,), (1,), view.storage_offset() - 1).add_(1)
    with pytest.raises(AssertionError, match="the first at -1"):
        guards.assert_intact()


def test_far_apart_passes_32_bits(device, much_memory):
    tensor = torch.randint(100, (4, 3, 2), dtype=torch.int8, device=device)
    view = harness.far_apart(tensor, dim=1)
    harness.assert_same_bits(view, tensor)
    assert view[0, -1].storage_offset() >= 1 << 31


def test_one_odd_repeat_is_caught(device):
    calls = itertools.count()
    with pytest.raises(AssertionError, match="other bits"):
        inputs = {"y": torch.zeros(2, device=device)}
        harness.assert_repeatable(lambda y: y.add_(next(calls) == 29), inputs, times=30)


def test_a_write_before_a_refusal_is_caught():
    def step(y):
        y.add_(1)
        raise ValueError("too late")

    with pytest.raises(AssertionError, match="other bits"):
        harness.assert_refused(step, {"y": torch.zeros(2)}, ValueError, "late")


def test_a_sample_reaches_every_value_of_every_axis(monkeypatch):
    grid = list(itertools.product(range(8), "abc", (True, False)))
    monkeypatch.setattr(settings, "full_grid", False)
    assert [len(set(axis)) for axis in zip(*harness.sample(grid, 11), strict=True)] == [8, 3, 2]
    monkeypatch.setattr(settings, "full_grid", True)
    assert harness.sample(grid, 11) == grid
