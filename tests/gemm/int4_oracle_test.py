"""W4A16 against its fp64 oracle."""

import pytest
import torch

import tilewright
from kernels.gemm import int4_cases
from kernels.gemm.int4_cases import Case
from tests import harness
from tests.gemm.int4_support import assert_right, make_inputs, pack
from tests.gemm.support import on_gpu

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(("k", "group"), [(352, 32), (320, 64), (384, 128), (301, None)])
def test_each_weight_comes_out_rounded_once(k, group, has_zeros, dtype, backend, device):
    """Rows of the identity pick weights out, so that no sum rounds."""
    inputs = int4_cases.make_inputs(Case(0, 72, k, group, has_zeros, dtype=dtype), device)
    rows = slice(None, None, 1 if harness.ON_GPU else 11)
    eye = torch.eye(k, dtype=dtype, device=device)[rows]
    got = tilewright.gemm(eye, pack(inputs), out_dtype=FP32, backend=backend)
    assert torch.equal(got, int4_cases.weight(inputs).to(dtype).float()[rows])


@pytest.mark.parametrize(
    "case",
    [
        Case(1, 1, 1, None),
        Case(17, 130, 192, 64, is_reordered=True, dtype=FP16),
        Case(70, 64, 128, has_zeros=False),
        on_gpu(Case(1, 6144, 4096, has_zeros=False)),
        on_gpu(Case(16, 28672, 4096, 32, dtype=FP16)),
        on_gpu(Case(32, 4096, 14336, is_reordered=True)),
        on_gpu(Case(64, 8192, 8192)),
        on_gpu(Case(128, 6144, 4096, 64)),
        on_gpu(Case(512, 4096, 14336, has_zeros=False)),
        on_gpu(Case(2050, 6152, 4096, dtype=FP16)),
        on_gpu(Case(70000, 64, 128, is_reordered=True)),
        on_gpu(Case(2, 70001, 128)),
    ],
    ids=str,
)
def test_a_layer(case, backend, device):
    assert_right(make_inputs(case, device), backend)


@pytest.mark.parametrize("rows", [3, on_gpu(2100)])
@pytest.mark.parametrize(
    ("activation", "bias", "out"),
    [(None, None, None), ("relu", FP32, FP16), ("gelu", BF16, FP32), ("silu", None, BF16)],
    ids=str,
)
def test_the_epilogue(rows, activation, bias, out, backend, device):
    inputs = make_inputs(Case(rows, 40 if rows == 3 else 4096, 128), device)
    inputs |= {"activation": activation, "out": None, "out_dtype": out}
    inputs["bias"] = bias and inputs["bias"].to(bias)
    assert assert_right(inputs, backend).dtype == (out or BF16)


@pytest.mark.parametrize("gives_out", [False, True])
def test_a_batch_of_matrices_shares_the_weights(gives_out, backend, device):
    inputs = make_inputs(Case(6, 40, 128), device)
    a, out = (inputs[name].unflatten(0, (3, 2)).transpose(0, 1) for name in ("a", "out"))
    got = assert_right(inputs | {"a": a, "out": out if gives_out else None}, backend)
    assert (got is out) == gives_out


def test_a_nan_stays_in_its_row_and_column(backend, device):
    inputs = int4_cases.make_inputs(Case(5, 72, 160, 32), device)
    inputs["a"][1, 159], inputs["scales"][4, 70] = torch.nan, torch.nan
    expected = torch.zeros(5, 72, dtype=torch.bool, device=device)
    expected[1] = expected[:, 70] = True
    got = tilewright.gemm(inputs["a"], pack(inputs), backend=backend)
    assert torch.equal(got.isnan(), expected)


def test_the_default_back_end_stays_near_the_unrounded_weights(device):
    inputs = int4_cases.make_inputs(Case(8, 128, 1024), device)
    exact = inputs["a"].double() @ int4_cases.weight(inputs)
    got = tilewright.gemm(inputs["a"], pack(inputs), out_dtype=FP32)
    assert (got - exact).norm() < 2**-9 * exact.norm()


def test_a_benchmark_and_its_plain_form_agree_with_the_oracle(device):
    work = int4_cases.workload(Case(3, 64, 256), device)
    inputs = work.inputs()
    for step in work.ours(tilewright, inputs, None), work.plain(inputs):
        assert work.error(step(), work.expected(inputs)) < work.tolerance
