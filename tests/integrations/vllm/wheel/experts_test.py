"""vLLM's own layers of experts, with the plug-in, against the fp64 oracle."""

from inspect import signature

import pytest
import torch

from kernels.gemm import experts_reference as reference
from kernels.gemm.experts_cases import Case, make_inputs
from tests.integrations.vllm import stand_ins
from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._experts import kernels, selection

pytest_plugins = ["tests.integrations.vllm.wheel.support"]

PLAIN, FP8 = (Case(9, 4, fp8=fp8, dtype=DTYPE) for fp8 in (False, True))
SERVED = "runs the experts in 1 layer. Left to vLLM: all else"


@pytest.fixture(autouse=True)
def config(engine, plugin, monkeypatch):
    stand_ins.stand_in_for_experts(monkeypatch.setattr)
    load_model()  # the plug-in offers its experts from here on
    with set_current_vllm_config(config := VllmConfig()), torch.no_grad():
        yield config


def build(case, block=(128, 128), **options):
    """Returns a loaded layer, and the inputs whose weights it has."""
    inputs = make_inputs(case, torch.device("cpu"))
    if case.fp8:
        options["quant_config"] = Fp8Config(True, weight_block_size=block and list(block))
    options = {"activation": case.activation, "params_dtype": DTYPE, "prefix": "experts"} | options
    layer = FusedMoEFactory(case.experts, case.top_k, case.hidden, case.inner, **options)
    experts = layer.routed_experts
    for theirs, ours in ("w13", "gate_up"), ("w2", "down"):
        getattr(experts, f"{theirs}_weight").copy_(inputs[ours])
        if case.fp8 and block == (128, 128):
            getattr(experts, f"{theirs}_weight_scale_inv").copy_(inputs[f"scale_{ours}"])
    experts.quant_method.process_weights_after_loading(experts)
    load_model(layer)
    return layer, inputs


def run(layer, inputs, config):
    """The router's logits are the first columns of a token. It adds its choices to the inputs."""
    x = inputs["x"]
    logits = x[:, : len(inputs["down"])].contiguous()
    chosen, inputs["topk_ids"] = logits.float().topk(inputs["topk_ids"].shape[1])
    inputs["topk_weights"] = chosen.softmax(1)
    with set_forward_context(None, config, num_tokens=len(x)):
        return layer(x.clone(), logits)


def assert_near(got, inputs, added=0):
    expected = reference.moe_experts(inputs, DTYPE) + added
    assert ((got - expected).norm(dim=1) <= 5e-3 * expected.norm(dim=1)).all()


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of our op."""
    made, op = [], kernels.moe_experts
    monkeypatch.setattr(kernels, "moe_experts", lambda *a, **k: (made.append(a), op(*a, **k)))
    return made


@pytest.mark.parametrize(
    "case",
    [PLAIN, FP8, *(Case(9, 4, dtype=DTYPE, activation=name) for name in ("gelu", "gelu_tanh"))],
    ids=str,
)
def test_it_serves_a_layer_by_default(case, config, calls, log):
    layer, inputs = build(case)
    assert SERVED in log("INFO")[-1] and not log("WARNING")
    assert_near(run(layer, inputs, config), inputs)
    assert len(calls) == 2 and calls[-1][0].dtype == DTYPE  # the first was the trial


def test_scales_are_powers_of_two_where_vllm_s_are(config, monkeypatch):
    layer, inputs = build(FP8)
    monkeypatch.setattr(kernels, "is_deep_gemm_e8m0_used", lambda: True)
    inputs["power_of_two"] = True
    assert_near(run(layer, inputs, config), inputs)


def test_tokens_that_travel_arrive_quantised(config, calls, monkeypatch):
    layer, inputs = build(FP8)
    monkeypatch.setattr(kernels, "sends_tokens", lambda config: True)
    assert_near(run(layer, inputs, config), inputs)
    assert calls[-1][0].dtype == torch.float8_e4m3fn


def test_the_router_s_weight_on_the_input(config):
    layer, inputs = build(
        Case(9, 4, 1, dtype=DTYPE), apply_router_weight_on_input=True, renormalize=False
    )
    got = run(layer, inputs, config)
    weights = inputs["x"][:, :4].float().softmax(1).amax(1, keepdim=True)
    assert_near(got, inputs | {"x": inputs["x"] * weights.to(DTYPE), "topk_weights": None})


def test_shared_experts_are_added(config, log):
    layer, inputs = build(PLAIN, shared_experts=torch.nn.Tanh())
    assert SERVED in log("INFO")[-1]
    assert_near(run(layer, inputs, config), inputs, inputs["x"].double().tanh())


def test_an_explicit_backend_is_respected(config, calls, log):
    config.kernel_config.moe_backend = "triton"
    layer, inputs = build(PLAIN)
    assert "the experts in 1 layer (--moe-backend is triton)" in log("INFO")[-1]
    assert_near(run(layer, inputs, config), inputs)
    assert not calls


@pytest.mark.parametrize(
    ("case", "options", "why"),
    [
        (PLAIN, {"has_bias": True}, "they have biases"),
        (PLAIN, {"activation": "swigluoai"}, "their activation is swigluoai"),
        (PLAIN, {"swiglu_limit": 7.0}, "their activation is clamped"),
        (PLAIN, {"params_dtype": torch.float32}, "their dtype is torch.float32"),
        (Case(9, 4, inner=12), {}, "their widths, (256, 12), are not multiples of 8"),
        (FP8, {"block": (64, 64)}, "their weights are neither 16-bit nor fp8 in blocks of 128"),
    ],
)
def test_what_it_cannot_serve_stays_with_the_reason(case, options, why, log):
    build(case, **options)
    assert f"Left to vLLM: the experts in 1 layer ({why}" in log("INFO")[-1]


def test_vllm_knows_the_class_and_its_constructor(config):
    """Elastic expert parallelism reads the parameters, and some fast paths test for the class."""
    theirs = triton_moe.TritonExperts
    assert signature(selection.TilewrightExperts.__init__) == signature(theirs.__init__)
    config.kernel_config.moe_backend = "triton"
    layer, _ = build(PLAIN)
    assert type(layer.routed_experts.quant_method.moe_kernel.fused_experts) is theirs


def test_a_model_s_hook_keeps_vllm_s_kernels(config, calls):
    layer, inputs = build(PLAIN)
    hooked = []
    experts = layer.routed_experts.quant_method.moe_kernel.fused_experts
    experts.post_gemm2_hook = lambda parts, out: hooked.append(parts)
    run(layer, inputs, config)
    assert len(hooked) == len(calls) == 1


@pytest.mark.parametrize("change", ["results", "signature"])
def test_a_release_that_differs_keeps_its_kernels(change, config, log, monkeypatch):
    theirs = triton_moe.TritonExperts
    if change == "results":
        monkeypatch.setattr(theirs, "moe_sum", lambda _, rows, out, *__: out.copy_(rows.mean(1)))
    else:
        monkeypatch.setattr(theirs, "apply", lambda self, output, novelty: None)
    build(PLAIN)
    (warning,) = log("WARNING")
    assert ("differs from ours by" if change == "results" else "novelty") in warning
    assert "runs nothing in this model" in log("INFO")[-1]


def test_it_goes_first_only_where_it_serves_and_can_be_undone(monkeypatch):
    layer_config = build(FP8)[0].moe_config

    def first(*keys):
        return fp8._get_priority_backends(layer_config, *keys)[0].name

    assert first(*selection._BLOCK_FP8) == "TRITON" != first(None, None)
    monkeypatch.setattr(selection, "sends_tokens", lambda config: True)
    assert first(*selection._BLOCK_FP8) != "TRITON"
    integration.unregister()
    for oracle, backends in (
        (fp8, fp8.Fp8MoeBackend),
        (unquantized, unquantized.UnquantizedMoeBackend),
    ):
        assert oracle.backend_to_kernel_cls(backends.TRITON) == [triton_moe.TritonExperts]
