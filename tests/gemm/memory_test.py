"""GEMM reads and writes just the elements of its arguments, wherever those lie."""

import pytest
import torch

import tilewright
from kernels.gemm import bounds
from kernels.gemm.cases import FP32, FP64, Case, fused, make_inputs, small_integers
from tests import harness
from tests.gemm import support
from tests.gemm.support import assert_case, assert_right, on_gpu
from tilewright import GemmConfig


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [Case(13, 37, 72), Case(13, 40, 67), Case(13, 37, 67, FP64), on_gpu(Case(131, 259, 1099))],
    ids=str,
)
def test_aligned_rows_that_end_inside_a_vector(case, backend, device):
    """Slices of wider matrices, whose other columns are NaN."""
    inputs = make_inputs(fused(case), device)

    def padded(matrix):
        wide = matrix.new_full((len(matrix), -(-matrix.shape[1] // 16) * 16 + 16), torch.nan)
        return wide[:, : matrix.shape[1]].copy_(matrix)

    views = {name: padded(inputs[name]) for name in ("a", "c", "out")}
    assert_right(inputs | views | {"b": padded(inputs["b"].T).T}, backend)
    assert views["out"]._base[:, case.n :].isnan().all()


@pytest.mark.parametrize(
    ("name", "axis"),
    [(name, axis) for name in "abc" for axis in range(3)]
    + [("scale_a", 0), ("scale_b", 1), ("bias", 0)],
)
def test_an_input_may_be_broadcast(name, axis, backend, device):
    inputs = make_inputs(fused(Case(16, 40, 72, batch=2)), device)
    broadcast = inputs[name].narrow(axis, 1, 1).expand_as(inputs[name])
    assert_right(inputs | {name: broadcast}, backend)


def test_a_batch_may_be_the_heads_of_one_tensor(backend, device):
    inputs = make_inputs(Case(16, 40, 72, batch=3), device)
    heads = {name: inputs[name].transpose(0, 1).contiguous().transpose(0, 1) for name in "ab"}
    out = inputs["out"].new_empty(16, 3, 40).transpose(0, 1)
    assert_right(inputs | heads | {"out": out}, backend)


@pytest.mark.parametrize("mode", [None, "serial", "parallel"])
def test_c_may_be_out(mode, backend, device):
    inputs = make_inputs(fused(Case(40, 48, 264)), device)
    config = mode and GemmConfig(split_k=3, split_k_mode=mode)
    assert_right(inputs | {"out": inputs["c"], "config": config}, backend)


def test_c_is_never_read_when_beta_is_zero(backend, device):
    inputs = make_inputs(Case(16, 48, beta=1), device)
    assert_right(inputs, backend)
    inputs["c"].fill_(torch.nan)
    assert tilewright.gemm(**inputs | {"beta": 0.0}, backend=backend).isfinite().all()


def test_nothing_is_left_of_earlier_calls(backend, device):
    """The calls share a signature, and the first fills any partial sums with NaN."""
    case = fused(Case(8, 16, 1040))
    poisoned = make_inputs(case, device)
    poisoned["a"].fill_(torch.nan)
    assert support.result(poisoned, backend).isnan().all()
    for seed, (alpha, beta) in enumerate([(1.0, 1.0), (-2.5, 0.25), (0.0, 3.0)]):
        assert_right(make_inputs(case, device, seed) | {"alpha": alpha, "beta": beta}, backend)


def test_a_split_of_no_k(backend, device):
    assert_case(fused(Case(16, 48, 0)), backend, device, config=GemmConfig(split_k=3))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("name", ["a", "out"])
def test_2049_rows_at_a_stride_of_a_million(name, backend, device):
    inputs = make_inputs(Case(2049, 64, 64), device)
    assert_right(inputs | {name: harness.far_apart(inputs[name])}, backend)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize(
    "case",
    [
        Case(8, 8, 8, batch=66_000),
        Case(3, 5, 7, batch=66_000),
        Case(66_000 * 128, 8, 8),
        Case(66_000 * 128, 1, 3),
        Case(1, 66_000 * 128, 8),
        Case(1, 66_000 * 128, 3),
        Case(8, 8, 66_000 * 8, out=FP32),
    ],
    ids=str,
)
def test_counts_past_65535(case, backend, device):
    """Small integers make every sum exact, where a bound on a long one would hide a lost tile."""
    inputs = make_inputs(case, device, draw=small_integers)
    dtype = inputs["out"].dtype
    assert tilewright.gemm(**inputs, backend=backend).equal(bounds.exact(inputs, dtype).to(dtype))
