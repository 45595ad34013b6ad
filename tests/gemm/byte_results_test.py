"""8-bit results: their roundings, their limits, and the rest of the formula before them."""

import math

import pytest
import torch

import tilewright
from kernels.gemm.cases import (
    BF16,
    BYTES,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    INT8,
    NAMES,
    UINT8,
    Case,
    fused,
    make_inputs,
)
from tests import harness
from tests.gemm.support import assert_case, assert_right, on_gpu

each_result = pytest.mark.parametrize("dtype", BYTES, ids=NAMES.get)


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def result_of(values, dtype, backend, device):
    """They reach the rounding as a bias, beside a product of zeros."""
    a, weight = (torch.zeros(rows, 16, dtype=BF16, device=device) for rows in (2, len(values)))
    bias = values.to(device)
    return tilewright.gemm(a, weight.T, bias=bias, out_dtype=dtype, backend=backend)[1].cpu()


@each_result
def test_ties_go_to_even_and_their_neighbours_to_the_nearest(dtype, backend, device):
    codes, numbers = every_value(UINT8), every_value(dtype).float()
    codes = codes[numbers.isfinite() & ((numbers != 0) | (codes == 0))]  # with one zero
    steps, order = codes.view(dtype).float().sort()
    low, high, low_is_even = steps[:-1], steps[1:], codes[order][:-1] % 2 == 0
    ties = (low + high) / 2
    values = torch.cat([steps, ties.nextafter(low), ties.nextafter(high), ties])
    expected = torch.cat([steps, low, high, torch.where(low_is_even, low, high)])
    harness.assert_within(result_of(values, dtype, backend, device), expected, 0)


@pytest.mark.parametrize(
    ("dtype", "lowest", "highest", "nan"),
    [
        (E4M3, -448, 448, math.nan),
        (E5M2, -57344, 57344, math.nan),
        (INT8, -128, 127, 0),
        (UINT8, 0, 255, 0),
    ],
    ids=str,
)
def test_what_does_not_fit_saturates(dtype, lowest, highest, nan, backend, device):
    large = torch.tensor([highest + 0.5, highest * 1.1, 2.0**31, 3e38, math.inf])
    values = torch.cat([large, -1 - large, torch.tensor([math.nan, -math.nan])])
    expected = torch.tensor([highest] * 5 + [lowest] * 5 + [nan] * 2)
    harness.assert_within(result_of(values, dtype, backend, device), expected, 0)


@each_result
def test_every_value_of_c_is_read_in_place(dtype, backend, device):
    c = every_value(dtype).view(8, 32).to(device)
    a, weight = (torch.zeros(rows, 16, dtype=BF16, device=device) for rows in c.shape)
    inputs = {"a": a, "b": weight.T, "c": c, "out": c, "beta": 1.0}
    assert_right(inputs, backend)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    "case",
    [
        Case(16, a=BF16, out=E4M3),
        Case(16, a=E4M3, out=E5M2, batch=2),
        Case(16, a=FP16, out=INT8, layouts="rccc"),
        Case(3, 5, 7, FP32, out=UINT8),
        on_gpu(Case(1304, 3401, 400, E4M3, out=E4M3)),
    ],
    ids=str,
)
def test_the_whole_epilogue(case, backend, device):
    assert_case(fused(case), backend, device)


@pytest.mark.parametrize("bias", [FP32, BF16, FP16], ids=NAMES.get)
def test_an_int8_layer_gives_int8(bias, backend, device):
    case = Case(16, 48, a=INT8, out=INT8, alpha=0.01, scales="vector", bias=True, activation="relu")
    inputs = make_inputs(case, device)
    assert_right(inputs | {"bias": (10 * inputs["bias"]).to(bias)}, backend)


def test_an_8_bit_bias_is_refused(device):
    inputs = make_inputs(Case(4, 8, 16, out=E4M3, bias=True), device)
    with pytest.raises(
        TypeError, match=r"bias must be torch.float32 or .* got torch.float8_e4m3fn"
    ):
        tilewright.gemm(**inputs | {"bias": inputs["bias"].to(E4M3)})


def test_fp64_has_none(device):
    with pytest.raises(TypeError, match=r"out_dtype .* must be torch.float64 for"):
        tilewright.gemm(**make_inputs(Case(4, 8, 16, FP64, out=INT8), device))
