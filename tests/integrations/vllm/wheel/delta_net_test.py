"""The plug-in's delta net, inside the real vLLM's layer."""

import dataclasses
from itertools import accumulate

import pytest
import torch

from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen

from kernels.gated_delta_rule.reference import gated_delta_rule
from kernels.workload import relative_error
from tests.integrations.vllm.stand_ins import stand_in_for_delta_net
from tilewright.integrations.vllm._delta_net.trial import Request, describe_step

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine", "on_the_cpu")

Layer, CPU, ROWS = qwen.QwenGatedDeltaNetAttention, torch.device("cpu"), 8


@pytest.fixture
def on_the_cpu(monkeypatch):
    stand_in_for_delta_net(monkeypatch.setattr)


@pytest.fixture
def make_layer(engine, monkeypatch):
    def make(**attributes):
        monkeypatch.setattr(engine.cache_config, "mamba_ssm_cache_dtype", "float32")
        engine.compilation_config.static_forward_context.clear()
        layer = Layer(engine.model_config.hf_text_config, engine, "layers.0.linear_attn")
        vars(layer).update(attributes)
        layer.conv1d.to(DTYPE).weight.normal_(std=0.5)
        layer.A_log.normal_(std=0.5)
        layer.dt_bias.normal_(-4, 0.5)
        kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        layer.kv_cache = tuple(torch.randn(ROWS, *shape).to(dtype) for shape, dtype in kinds)
        return layer

    return make


def projections(layer, tokens):
    """qkv, b and a, as slices of wider rows."""
    widths = [layer.conv_dim, layer.num_v_heads, layer.num_v_heads, 4]
    return torch.randn(tokens, sum(widths)).to(DTYPE).split(widths, dim=1)[:3]


def run(layer, step, inputs):
    out = torch.zeros(len(inputs[0]), layer.num_v_heads, layer.head_v_dim, dtype=DTYPE)
    qkv, b, a = (tensor.clone() for tensor in inputs)
    with override_forward_context(ForwardContext({}, {layer.prefix: step}, {})):
        layer._forward_core(mixed_qkv=qkv, b=b, a=a, core_attn_out=out)
    return out


def expected_outputs(layer, qkv, b, a):
    """Of a whole request, in fp64."""
    padded = torch.nn.functional.pad(qkv.double().T, (layer.conv_kernel_size - 1, 0))
    mixed = torch.conv1d(padded, layer.conv1d.weight.double(), groups=layer.conv_dim).T
    q, k, v = torch.nn.functional.silu(mixed)[None].split([32, 32, 128], dim=2)
    g = -layer.A_log.exp() * torch.nn.functional.softplus(a.double() + layer.dt_bias)
    operands = q[:, :, None], k[:, :, None], v.unflatten(2, (2, 64)), g[None], b.sigmoid()[None]
    return gated_delta_rule(*operands, use_qk_l2norm_in_kernel=True)[0][0]


def test_requests_through_chunks_checkpoints_mixed_steps_and_decodes(plugin, make_layer, calls):
    layer = make_layer()
    assert layer.obstacle is None
    first, second = projections(layer, 140), projections(layer, 70)
    expected = {id(text): expected_outputs(layer, *text) for text in (first, second)}
    # Each request with its text and its position. Row 5 resumes from the checkpoint of row 1.
    for requests in [
        [(Request(75, 1, False, (64, 5)), first, 0), (Request(3, 2, False), second, 0)],
        [(Request(1, 2), second, 3), (Request(64, 1), first, 75), (Request(9, 5), first, 64)],
        [(Request(1, 1), first, 139), (Request(65, 2, True, (64, 6)), second, 4)],
        [(Request(1, 5), first, 73), (Request(1, 6), second, 68), (Request(1, 2), second, 69)],
    ]:
        pieces = [[x[at : at + r.tokens] for x in text] for r, text, at in requests]
        step = describe_step([request for request, _, _ in requests], CPU)
        calls.clear()
        out = run(layer, step, [torch.cat(parts) for parts in zip(*pieces, strict=True)])
        assert ("recurrent_gated_delta_rule" in dict(calls)) == (step.num_decodes > 0)
        assert ("chunk_gated_delta_rule" in dict(calls)) == (step.num_prefills > 0)
        ends = accumulate(request.tokens for request, _, _ in requests)
        for (request, text, at), end in zip(requests, ends, strict=True):
            wanted = expected[id(text)][at : at + request.tokens]
            assert relative_error(out[end - request.tokens : end], wanted) < 5e-3


def test_the_padding_of_a_decode_leaves_the_null_row_alone(plugin, make_layer):
    layer = make_layer()
    before = [pool.clone() for pool in layer.kv_cache]
    step = describe_step([Request(1, 3), Request(1, 0), Request(1, 0)], CPU)
    out = run(layer, step, projections(layer, 3))
    assert out[0].any() and not out[1:].any()
    for pool, old in zip(layer.kv_cache, before, strict=True):
        assert (pool != old).flatten(1).any(1).nonzero().tolist() == [[3]]


def test_the_log_says_what_is_served(plugin, make_layer, log):
    load_model(make_layer(), make_layer())
    (line,) = log("INFO")
    assert "runs the delta rule's prefill and decode in 2 layers. Left to vLLM: all else" in line
    assert not log("WARNING")


def assert_left_to_vllm(layers, log, calls, why):
    load_model(*layers)
    (line,) = log("INFO")
    assert "runs nothing in this model" in line and why in line
    calls.clear()
    assert run(layers[0], describe_step([Request(1, 3)], CPU), projections(layers[0], 1)).any()
    assert not calls


def test_other_arithmetic_stays_with_vllm(plugin, make_layer, monkeypatch, log, calls):
    original = Layer._forward_core

    def doubles_beta(self, mixed_qkv, b, a, core_attn_out):
        original(self, mixed_qkv, 2 * b, a, core_attn_out)

    monkeypatch.setattr(Layer, "_forward_core", doubles_beta)
    assert_left_to_vllm([make_layer(), make_layer()], log, calls, "differs from ours")
    (warning,) = log("WARNING")
    assert "the output of a decode differs from ours" in warning


def test_another_signature_stays_with_vllm(load_plugins, make_layer, monkeypatch, log, calls):
    original = Layer._forward_core

    def _forward_core(self, mixed_qkv, b, a, core_attn_out, gate=None):
        original(self, mixed_qkv, b, a, core_attn_out)

    monkeypatch.setattr(Layer, "_forward_core", _forward_core)
    load_plugins(TILEWRIGHT_VLLM="1")
    assert_left_to_vllm([make_layer()], log, calls, "core_attn_out, gate)")
    assert len(log("WARNING")) == 1


def test_a_layer_that_our_cuda_kernels_decline_stays_with_vllm(plugin, make_layer, log, calls):
    assert_left_to_vllm([make_layer(backend="cuda")], log, calls, "it needs an NVIDIA GPU")


def test_a_step_with_metadata_that_we_do_not_know_stays_with_vllm(plugin, make_layer, log, calls):
    layer, known = make_layer(), describe_step([Request(1, 3)], CPU)
    fields = [("rewind_to", object, None)]
    Newer = dataclasses.make_dataclass("Newer", fields, bases=(type(known),))
    assert layer.obstacle is None
    for rewind_to in (None, torch.zeros(1), torch.zeros(1)):
        calls.clear()
        assert run(layer, Newer(**vars(known), rewind_to=rewind_to), projections(layer, 1)).any()
        assert bool(calls) == (rewind_to is None)
    (warning,) = log("WARNING")
    assert "their metadata sets rewind_to" in warning
