"""In batch-invariant mode, the rows of a thin last wave may get a launch of their own."""

from dataclasses import replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernels.gemm.cases import E4M3, Case, fused, make_inputs, some_rows
from tests import harness
from tests.gemm import support
from tests.harness.hopper import H200
from tilewright.ops.gemm import two_launches
from tilewright.ops.gemm.api import GEMM
from tilewright.ops.gemm.cuda.candidates import invariant_splits
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.shortlist import rows_of_first_launch

BLOCKS = Case(1025, 2112, 7168, E4M3, scales="block")
SPLIT = [
    BLOCKS,
    fused(BLOCKS),
    Case(1800, 2112, 7168, scales="single"),
    fused(Case(1800, 2112, 7168)),
    Case(1800, 2112, 7168, batch=1),
]


def first_rows(case):
    with harness.batch_invariant():
        problem = support.cuda_problem(case)
        return rows_of_first_launch(problem, H200, invariant_splits(problem))


@given(st.integers(1, 9000), st.integers(1, 9000), st.integers(8, 256), st.integers(1, 144))
def test_whole_waves_hold_as_many_rows_of_tiles_as_they_can(m, n, columns, num_sms):
    rows = two_launches.rows_in_whole_waves(m, n, (128, columns), num_sms)
    across = len(range(0, n, columns))
    tiles = across * len(range(0, m, 128))
    in_whole_waves = tiles - tiles % num_sms
    assert rows % 128 == 0 and 0 <= in_whole_waves - rows // 128 * across < across


@pytest.mark.parametrize(
    ("case", "first"),
    [
        (BLOCKS, 896),
        (replace(BLOCKS, m=1), 1),
        (replace(BLOCKS, m=896), 896),
        (replace(BLOCKS, m=1792), 1792),
        (replace(BLOCKS, batch=2), 1025),
        (replace(BLOCKS, n=4224), 1025),  # in one run of K
        (replace(BLOCKS, layouts="ccrr"), 1025),  # which no kernel takes
    ],
    ids=str,
)
def test_only_a_thin_last_wave_of_a_kernel_that_adds_runs_goes_apart(case, first):
    assert first_rows(case) == first


@pytest.mark.parametrize("case", SPLIT, ids=str)
def test_the_cases_below_take_two_launches_on_an_h200(case):
    assert first_rows(case) < case.m


@pytest.fixture
def cut(monkeypatch):
    """Makes any GPU choose as an H200 does, and gives the spy on `two_launches.bind`."""
    monkeypatch.setattr(Gpu, "of", lambda device: H200)
    monkeypatch.setattr(GEMM, "_launches", {})
    with mock.patch.object(two_launches, "bind", wraps=two_launches.bind) as bind:
        yield bind


@pytest.mark.gpu
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("case", SPLIT, ids=str)
def test_rows_keep_their_bits_in_either_launch(case, cut, backend, device):
    inputs, rows = make_inputs(case, device), first_rows(case)
    spans = slice(0, 3), slice(rows - 5, rows + 5), slice(case.m - 1, case.m)
    with harness.batch_invariant():
        whole = support.result(inputs, backend)
        parts = [support.result(some_rows(inputs, span), backend) for span in spans]
    cut.assert_called_once()
    support.assert_near_oracle(whole, inputs)
    harness.assert_same_bits(parts, [whole[..., span, :] for span in spans])


@pytest.mark.gpu
@pytest.mark.backends("cuda")
def test_both_launches_replay_on_new_values(cut, backend, device):
    inputs = make_inputs(fused(BLOCKS), device)
    later = inputs | {name: inputs[name].flip(0) for name in ("c", "scale_a")}
    with harness.batch_invariant():
        harness.assert_graph_replays(support.make_step(backend), inputs, later)
    assert cut.called
