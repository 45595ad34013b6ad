"""`gated_activation` is near the oracle, and `quantize_fp8`'s options for experts are exact."""

# ruff: noqa: RUF012
import pytest
import torch

import tilewright
from kernels.gemm import experts_reference, quantize_reference
from kernels.gemm.cases import BF16, E4M3, FP16
from tests import harness
from tests.gemm.support import on_gpu
from tests.harness.contract import LONG, Contract

GATES = pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])


def gated_inputs(shape, device, seed=0, dtype=BF16):
    rows, width = shape
    generator = torch.Generator(device).manual_seed(seed)
    x = 3 * torch.randn(rows, 2 * width, generator=generator, device=device).to(dtype)
    live_rows = torch.tensor([rows - seed % 2], device=device)
    return {"x": x, "activation": "silu", "live_rows": live_rows, "out": x[:, :width].clone()}


def count_live(inputs):
    return len(inputs["x"]) if inputs["live_rows"] is None else max(int(inputs["live_rows"]), 0)


def assert_gated(inputs, backend):
    __tracebackhide__ = True
    x, expected = inputs["x"][: count_live(inputs)], inputs["out"].double()
    expected[: len(x)] = experts_reference.gated_activation(x, inputs["activation"])
    bound, number = torch.zeros_like(expected), torch.finfo(x.dtype)
    bound[: len(x)] = number.eps / 2 * expected[: len(x)].abs().clamp_min(number.tiny)
    bound[: len(x)] += 2**-21 * x.double().unflatten(1, (2, x.shape[1] // 2)).prod(1).abs()
    harness.assert_within(tilewright.gated_activation(**inputs, backend=backend), expected, bound)


def quantize_inputs(shape, device, seed=0, dtype=BF16):
    """Some copies are padding, so some rows of the results must keep their bits."""
    rows, width, copies = shape
    inputs = gated_inputs((rows, width), device, seed, dtype)
    del inputs["out"]
    generator = torch.Generator(device).manual_seed(seed)
    order = torch.randperm(rows * copies, generator=generator, device=device).view(rows, copies)
    return inputs | {
        "scatter": torch.where(order % 5 == 1, -1, order),
        "codes": torch.ones(rows * copies, width, device=device).to(E4M3),
        "scales": torch.ones(width // 128, rows * copies, device=device).T,
    }


def assert_quantized(inputs, backend):
    """It quantises just what `gated_activation` gives on the same back end."""
    __tracebackhide__ = True
    x = inputs["x"][: count_live(inputs)]
    if inputs["activation"]:
        x = tilewright.gated_activation(x.contiguous(), inputs["activation"], backend=backend)
    right = quantize_reference.quantize_fp8(x, 128, inputs.get("power_of_two", False))
    rows = torch.arange(len(x), device=x.device)[:, None]
    targets = rows if inputs["scatter"] is None else inputs["scatter"][: len(x)]
    is_live = (targets >= 0) & (targets < len(inputs["codes"]))
    expected = [inputs["codes"].double(), inputs["scales"].clone()]
    for whole, values in zip(expected, right, strict=True):
        whole[targets[is_live]] = values[rows.expand_as(targets)[is_live]]
    codes, scales = tilewright.quantize_fp8(**inputs, backend=backend)
    harness.assert_same_bits([codes.double(), scales], expected)


class TestGatedActivation(Contract):
    op, written, indices = "gated_activation", ("out",), ("live_rows",)
    aligned_on_cuda = lone_views = ("x", "out")
    sample, long_sample = (5, 24), (LONG, 768)
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [("x", 0), ("out", 0)]
    make_inputs = staticmethod(gated_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | {"x": inputs["x"][tokens], "out": None}

    def check(self, backend, inputs):
        assert_gated(inputs, backend)


class TestQuantizeForExperts(Contract):
    op, written, indices = "quantize_fp8", ("codes", "scales"), ("scatter",)
    aligned_on_cuda = lone_views = ("x", "codes")
    sample, long_sample = (5, 256, 2), (LONG, 768, 3)
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, 0) for name in ("x", "scatter", *written)] + [("scales", 1)]
    make_inputs = staticmethod(quantize_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in ("x", "scatter")}

    def check(self, backend, inputs):
        assert_quantized(inputs, backend)


@GATES
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_gates_of_every_size(activation, dtype, backend, device):
    gates = torch.arange(-(2**15), 2**15, 8, device=device).short().view(dtype)
    gates = torch.where(gates.isfinite() & (gates.abs() > 1e-30), gates, 0).view(-1, 1024)
    x = torch.cat([gates, torch.rand_like(gates) - 0.5], dim=1)
    inputs = {"x": x, "activation": activation, "live_rows": None, "out": torch.ones_like(gates)}
    assert_gated(inputs, backend)


@pytest.mark.parametrize("live_rows", [-1, 0, 3, 2**32])
@pytest.mark.parametrize("shape", [(0, 128), (5, 0), (5, 384), on_gpu((70000, 512))], ids=str)
def test_only_live_rows_are_written(shape, live_rows, backend, device):
    count = {"live_rows": torch.tensor([live_rows], device=device)}
    assert_gated(gated_inputs(shape, device) | count, backend)
    assert_quantized(quantize_inputs((*shape, 1), device) | count | {"scatter": None}, backend)


@GATES
def test_the_activation_fused_with_quantising(activation, backend, device):
    inputs = quantize_inputs((7, 384, 1), device, dtype=FP16) | {"activation": activation}
    assert_quantized(inputs | {"scatter": None, "live_rows": None, "power_of_two": True}, backend)


@pytest.mark.parametrize("shape", [(3, 128, 0), (3, 384, 10), on_gpu((20000, 2048, 2))], ids=str)
def test_a_row_goes_to_each_of_its_places(shape, backend, device):
    inputs = quantize_inputs(shape, device) | {"activation": None, "live_rows": None}
    inputs["x"] = inputs["x"][:, : shape[1]]
    inputs["scatter"][inputs["scatter"] == 2] = 2**32 + 1
    assert_quantized(inputs, backend)


def test_new_results_have_zeros_in_rows_that_get_nothing(device):
    x, count = torch.ones(2, 256, dtype=BF16, device=device), torch.tensor([1], device=device)
    out = tilewright.gated_activation(x, live_rows=count)
    codes, scales = tilewright.quantize_fp8(x, scatter=torch.tensor([[3, -1], [0, 2]]).to(device))
    assert out.any(1).tolist() == [True, False]
    assert codes.float().any(1).tolist() == scales.any(1).tolist() == [True, False, True, True]


@pytest.mark.parametrize("op", ["gated_activation", "quantize_fp8"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"activation": "relu"}, "activation must be one of 'silu', 'gelu', 'gelu_tanh'"),
        ({"x": torch.ones(2, 257).half()}, "x must be of even width"),
        ({"live_rows": torch.ones(2).int()}, r"live_rows must be of shape \[1\]"),
    ],
)
def test_bad_input_is_refused(op, change, message):
    with pytest.raises(ValueError, match=f"^{op}: {message}"):
        getattr(tilewright, op)(**{"x": torch.ones(2, 256).half(), "activation": "silu"} | change)


def test_scatter_needs_groups_of_128_and_no_repeats():
    x, scatter = torch.ones(2, 256).half(), torch.zeros(2, 1).int()
    with pytest.raises(ValueError, match="group_size must be 128 with activation, live_rows or"):
        tilewright.quantize_fp8(x, None, scatter=scatter)
    with harness.check_indices(), pytest.raises(ValueError, match="scatter must be free of rep"):
        tilewright.quantize_fp8(x, scatter=scatter)
