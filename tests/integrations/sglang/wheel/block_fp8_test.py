"""Our products and experts in the real SGLang's block-scaled fp8 layers."""

from tests.integrations.sglang.wheel import layers, support

# isort: split

import dataclasses
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.gemm import fp8_kernel
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe
from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config
from sglang.srt.runtime_context import get_exec

import tilewright
from kernels.gemm import experts_reference
from kernels.gemm.quantize_reference import quantize_fp8
from kernels.workload import relative_error
from tests.integrations.sglang.wheel.layers import BLOCK, DEVICE, normal, product, quantised
from tests.integrations.support import counts
from tilewright.integrations import sglang as integration

pytest_plugins = layers.PLUGINS
pytestmark = pytest.mark.usefixtures("on_this_device", "deep_gemm")

EXPERTS, HIDDEN, INNER, TOP_K = 4, 256, 128, 2
PRODUCT = "w8a8_block_fp8_matmul_deepgemm"


def exact_experts(x, w1, w2, routing, config, w1_scale, w2_scale):
    weights = routing.topk_weights * (config.routed_scaling_factor or 1)
    inputs = {"x": x, "gate_up": w1, "down": w2, "scale_gate_up": w1_scale, "scale_down": w2_scale}
    inputs |= {
        "topk_ids": routing.topk_ids,
        "topk_weights": weights,
        "activation": config.activation,
    }
    return experts_reference.moe_experts(inputs, x.dtype).to(x.dtype)


@pytest.fixture(autouse=True)
def kernels_of_sglang(monkeypatch):
    """On a CPU, the oracle stands in for the Triton experts."""
    if DEVICE.type != "cpu":
        return

    def experts(hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale, w2_scale, **_):
        return exact_experts(
            hidden_states, w1, w2, topk_output, moe_runner_config, w1_scale, w2_scale
        )

    monkeypatch.setattr(fused_moe, "fused_experts", experts)


def linear(k=256, n=192, **options):
    return quantised(ReplicatedLinear, k, n, **options)


def moe(**options):
    return quantised(FusedMoE, EXPERTS, HIDDEN, INNER, 0, TOP_K, inplace=False, **options)


def route(tokens):
    """-1 is another rank's expert."""
    weights, ids = normal(tokens, EXPERTS + 1, dtype=torch.float32).topk(TOP_K)
    return StandardTopKOutput(weights, ids.int() - 1, None)


def assert_experts_right(layer, out, x, routing):
    weights = layer.w13_weight, layer.w2_weight, routing, layer.moe_runner_config
    expected = exact_experts(x, *weights, layer.w13_weight_scale_inv, layer.w2_weight_scale_inv)
    assert relative_error(out, expected) < 1e-2


@pytest.mark.parametrize(
    ("rows", "k", "is_ours"),
    [(1, 256, True), (31, 256, True), (32, 256, False), (256, 12288, True), (257, 12288, False)],
)
def test_a_product_is_ours_where_it_is_faster(plugin, log, calls, rows, k, is_ours):
    (layer,), x = support.load_model(linear(k)), normal(rows, k)
    assert "runs block-scaled fp8 products of few rows in 1 layer" in log("INFO")[0]
    calls.clear()
    y, _ = layer(x)
    codes, scales = quantize_fp8(x, BLOCK, False)
    expected = product(codes, layer.weight, scales, layer.weight_scale_inv) + layer.bias
    assert relative_error(y, expected) < 1e-2
    assert len(calls) == is_ours


def test_a_product_of_quantised_rows_lands_in_the_storage_given(plugin, calls):
    (layer,), out = support.load_model(linear()), normal(5, 192)
    codes, scales = tilewright.quantize_fp8(normal(5, 256))
    calls.clear()
    operands = codes, layer.weight, [BLOCK, BLOCK], layer.weight_scale_inv, scales
    assert layer.quant_method.w8a8_block_fp8_linear(*operands, output=out) is out
    assert relative_error(out, product(codes, layer.weight, scales, layer.weight_scale_inv)) < 1e-2
    assert len(calls) == 1


def test_unregistering_gives_the_product_back(plugin):
    theirs = getattr(fp8_utils, PRODUCT)
    support.load_model(linear())
    assert getattr(fp8_utils, PRODUCT) is not theirs
    integration.unregister()
    assert getattr(fp8_utils, PRODUCT) is theirs


def test_a_product_that_differs_stays_with_sglang(plugin, log, rewrite, monkeypatch):
    rewrite(fp8_kernel, PRODUCT, ("return C", "return -C"))
    monkeypatch.setattr(fp8_utils, PRODUCT, getattr(fp8_kernel, PRODUCT))
    support.load_model(linear(), linear())
    (warning,) = log("WARNING")
    assert "differs from ours" in warning and "runs nothing" in log("INFO")[0]
    assert getattr(fp8_utils, PRODUCT) is getattr(fp8_kernel, PRODUCT)


@pytest.mark.parametrize("options", [{}, {"activation": "gelu"}, {"routed_scaling_factor": 2.5}])
@pytest.mark.parametrize("tokens", [1, 37])
def test_experts(plugin, log, calls, tokens, options):
    (layer,), x, routing = support.load_model(moe(**options)), normal(tokens, HIDDEN), route(tokens)
    assert "runs the fp8 experts in 1 layer" in log("INFO")[0]
    calls.clear()
    assert_experts_right(layer, layer(x, routing), x, routing)
    assert counts(calls)["moe_experts"] == 1


def test_experts_take_tokens_that_are_quantised_already(plugin):
    (layer,), x, routing = support.load_model(moe()), normal(8, HIDDEN), route(5)
    tokens = StandardDispatchOutput(
        torch.zeros_like(x[:5]), None, routing, tilewright.quantize_fp8(x)
    )
    assert_experts_right(
        layer, layer.quant_method.apply(layer, tokens).hidden_states, x[:5], routing
    )


def test_experts_whose_settings_change_go_back_to_sglang(plugin, calls):
    (layer,) = support.load_model(moe())
    layer.runner.config = dataclasses.replace(layer.runner.config, swiglu_limit=7.0)
    calls.clear()
    with mock.patch.object(fused_moe, "fused_experts", return_value=normal(3, HIDDEN)) as theirs:
        layer(normal(3, HIDDEN), route(3))
    assert not calls and theirs.call_args.kwargs["moe_runner_config"].swiglu_limit == 7


def test_experts_that_differ_stay_with_sglang(plugin, log, monkeypatch):
    theirs = fused_moe.fused_experts
    monkeypatch.setattr(fused_moe, "fused_experts", lambda **given: 2 * theirs(**given))
    (layer,) = support.load_model(moe())
    (warning,) = log("WARNING")
    assert "Triton experts differs" in warning
    assert layer.runner.fused_func.__name__ == "fused_experts_none_to_triton"


def with_lora(layer):
    return torch.nn.ModuleDict({"base_layer": layer})


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: linear(block=64), "it chose triton"),
        (lambda: linear(n=160), "whole blocks"),
        (lambda: moe(block=64), "whole blocks"),
        (lambda: moe(swiglu_limit=7.0), "they set swiglu_limit"),
        (lambda: moe(apply_router_weight_on_input=True), "they set apply_router_weight_on_input"),
        (lambda: with_lora(moe()), "they have LoRA"),
    ],
)
def test_says_why_a_layer_stays(plugin, log, calls, make, why):
    support.load_model(make())
    assert "runs nothing" in log("INFO")[0] and why in log("INFO")[0] and not calls


def test_experts_with_a_scale_for_each_tensor_stay_with_no_warning(plugin, log):
    other = layers.build(
        FusedMoE, EXPERTS, HIDDEN, INNER, 0, TOP_K, quant_config=ModelOptFp8Config(True)
    )
    support.load_model(other, moe())
    (line,) = log("INFO")
    assert "runs the fp8 experts in 1 layer" in line and "whole blocks" in line
    assert not log("WARNING")


def test_the_log_is_true_of_offloaded_layers(plugin, log):
    """The product is replaced for every layer. Here `meta` stands for the host's memory."""
    offloaded = linear().to("meta"), moe().to("meta")
    support.load_model(*offloaded)
    (line,) = log("INFO")
    assert "runs block-scaled fp8 products of few rows in 1 layer" in line
    assert "experts in 1 layer (its weights are offloaded)" in line and not log("WARNING")


def test_deterministic_inference_keeps_both_with_sglang(plugin, log):
    both = linear(), moe()
    with get_exec().deterministic.override(enable_deterministic_inference=True):
        support.load_model(*both)
    assert log("INFO")[0].count("own bits") == 2
