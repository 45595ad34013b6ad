"""`quantize_fp8` gives the oracle's bits, and what `gemm` takes."""

# ruff: noqa: RUF012
from functools import partial

import pytest
import torch

import tilewright
from kernels.gemm import quantize_reference as reference
from kernels.gemm.cases import BF16, E4M3, FP16
from kernels.gemm.quantize_cases import Case, make_inputs
from tests import harness
from tests.gemm.support import on_gpu
from tests.harness.contract import LONG, Contract

GROUP_SIZES = pytest.mark.parametrize("group_size", [128, None])
SCALES = pytest.mark.parametrize("power_of_two", [False, True])


def assert_right(inputs, backend):
    __tracebackhide__ = True
    options = inputs["group_size"], inputs["power_of_two"]
    right_codes, right_scales = reference.quantize_fp8(inputs["x"], *options)
    codes, scales = tilewright.quantize_fp8(**inputs, backend=backend)
    harness.assert_same_bits([scales, codes.double()], [right_scales, right_codes])


class TestQuantize(Contract):
    op = "quantize_fp8"
    written = ("codes", "scales")
    sample, long_sample = Case(5, 256), Case(LONG, 1024)
    on_gpu = {"tokens": Case(300, 9000, group_size=None)}
    as_views = compiled = {"tokens": Case(3, 203, group_size=None, power_of_two=True)}
    lone_views = ("x", *written)
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, axis) for name in lone_views for axis in range(2)]
    make_inputs = staticmethod(make_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | {"x": inputs["x"][tokens], "codes": None, "scales": None}

    def check(self, backend, inputs):
        assert_right(inputs, backend)


@SCALES
@pytest.mark.parametrize(
    "case",
    [
        (19, 384, 128, BF16),
        (19, 384, 128, FP16),
        (2, 8208, None, BF16),
        (3, 100, None, FP16),
        (0, 256, 128, BF16),
        (3, 0, 128, BF16),
        (3, 0, None, BF16),
        on_gpu((70000, 512, 128, BF16)),
        on_gpu((8000, 2048, 128, FP16)),
        on_gpu((500, 40000, None, FP16)),
    ],
    ids=str,
)
def test_the_oracle_s_bits(case, power_of_two, backend, device):
    assert_right(make_inputs(Case(*case, power_of_two), device), backend)


@SCALES
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_finite_value(dtype, power_of_two, backend, device):
    """Neighbours share a group, so that each binade has scales, down to the least."""
    values = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    x = torch.where(values.isfinite(), values, 0).view(-1, 1024)
    assert_right({"x": x, "group_size": 128, "power_of_two": power_of_two}, backend)


@SCALES
@GROUP_SIZES
def test_zeros_give_zeros_and_what_is_not_finite_stays_in_its_row(
    group_size, power_of_two, backend, device
):
    x = make_inputs(Case(4, 256), device)["x"]
    x[0], x[1, 200], x[2, 5] = 0, torch.nan, -torch.inf
    codes, scales = tilewright.quantize_fp8(
        x, group_size, power_of_two=power_of_two, backend=backend
    )
    assert not codes[0].view(torch.uint8).any()
    weights = torch.ones(16, 256, device=device).to(E4M3)
    weight_scales = torch.ones(scales.shape[1], 1, device=device)
    y = tilewright.gemm(codes, weights.T, scale_a=scales, scale_b=weight_scales, backend=backend)
    assert not y[0].any() and not y[1:3].isfinite().any() and y[3].isfinite().all()


@harness.gpu_kernels
@pytest.mark.parametrize("rows", [16, 600])
def test_a_chain_of_layers_waits_for_each_call(rows, backend, device):
    first = torch.randn(rows, 1024, device=device, dtype=BF16)
    weight = torch.randn(1024, 1024, device=device).to(E4M3)
    layer = partial(tilewright.gemm, b=weight.T, scale_b=torch.rand(8, 8, device=device) / 16)

    def chain(wait):
        x = first
        for _ in range(8):
            codes, scales = tilewright.quantize_fp8(x, backend=backend)
            wait()
            x = layer(codes, scale_a=scales, backend=backend)
            wait()
        return x

    expected = chain(torch.cuda.synchronize)
    harness.assert_same_bits(chain(lambda: None), expected)


def test_new_scales_are_columns_on_16_bytes(device):
    codes, scales = tilewright.quantize_fp8(torch.ones(5, 384, dtype=BF16, device=device))
    assert codes.is_contiguous() and scales.shape == (5, 3) and scales.stride() == (1, 8)


@pytest.mark.parametrize(
    ("x", "group_size", "error", "message"),
    [
        (torch.ones(2, 200, dtype=BF16), 128, ValueError, "K must be a multiple of group_size"),
        (torch.ones(2, 256, dtype=BF16), 64, ValueError, "group_size must be 128, or None"),
        (torch.ones(2, 2, 256, dtype=BF16), 128, ValueError, r"x must be of shape \[M, K\]"),
        (torch.ones(2, 256), None, TypeError, "x must be torch.float16 or torch.bfloat16"),
        ([1.0], 128, TypeError, "x must be a tensor"),
    ],
)
def test_bad_input_is_refused(x, group_size, error, message):
    with pytest.raises(error, match=f"^quantize_fp8: {message}"):
        tilewright.quantize_fp8(x, group_size)
