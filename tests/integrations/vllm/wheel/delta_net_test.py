"""The plug-in's delta net and its builder of metadata, inside the real vLLM's layer."""

import dataclasses
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch

from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm import envs
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
from vllm.v1.attention.backends import gdn_attn

import tilewright
from kernels.gated_delta_rule.reference import gated_delta_rule
from kernels.workload import relative_error
from tests.integrations.vllm.stand_ins import stand_in_for_delta_net
from tilewright.integrations.vllm._delta_net import trial
from tilewright.integrations.vllm._delta_net.builder import Backend, Builder
from tilewright.integrations.vllm._delta_net.invariance import cut
from tilewright.integrations.vllm._delta_net.layer import DeltaNet
from tilewright.integrations.vllm._delta_net.trial import Request, describe

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine", "on_the_cpu")

Layer, ROWS = qwen.QwenGatedDeltaNetAttention, 12
STEP, PREFILL = "gated_delta_step", "gated_delta_prefill"


@pytest.fixture
def on_the_cpu(monkeypatch):
    stand_in_for_delta_net(monkeypatch.setattr)


@pytest.fixture
def make_layer(engine, monkeypatch):
    monkeypatch.setattr(engine.cache_config, "mamba_ssm_cache_dtype", "float32")
    monkeypatch.setattr(engine.cache_config, "mamba_block_size", 64)

    def make(**attributes):
        engine.compilation_config.static_forward_context.clear()
        layer = Layer(engine.model_config.hf_text_config, engine, "layers.0.linear_attn")
        vars(layer).update(attributes)
        for linear in (layer.conv1d, layer.in_proj_qkvz, layer.in_proj_ba, layer.out_proj):
            weight = linear.to(DTYPE).weight
            weight.normal_(std=weight.shape[-1] ** -0.5)
            linear.cpu_linear = torch.nn.functional.linear
        layer.A_log.normal_(std=0.5)
        layer.dt_bias.normal_(-4, 0.5)
        layer.norm.weight.normal_()
        kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
        layer.kv_cache = tuple(torch.randn(ROWS, *shape).to(dtype) for shape, dtype in kinds)
        return layer

    return make


@pytest.fixture
def served(plugin, make_layer):
    def make(**attributes):
        layer = make_layer(**attributes)
        load_model(layer)
        assert layer.obstacle is None and layer.get_attn_backend() is Backend
        return layer

    return make


@pytest.fixture
def with_drafts(engine, monkeypatch):
    """Two draft tokens, for the layers and builders that are made from here on."""
    initialise = gdn_attn.GDNAttentionMetadataBuilder.__init__

    def with_two(builder, *args):
        initialise(builder, *args)
        vars(builder).update(num_spec=2, num_speculative_blocks=2, use_spec_decode=True)

    monkeypatch.setattr(gdn_attn.GDNAttentionMetadataBuilder, "__init__", with_two)
    return {"num_spec": 2}


def text(tokens):
    return torch.randn(tokens, 64).to(DTYPE)


def expected_outputs(layer, hidden):
    """Of a whole request, in fp64. With one key head, both layouts are q, k, v, z and b, a."""
    projections = torch.cat([layer.in_proj_qkvz.weight, layer.in_proj_ba.weight]).double()
    qkv, z, b, a = (hidden.double() @ projections.T).split([192, 128, 2, 2], dim=1)
    padded = torch.nn.functional.pad(qkv.T, (layer.conv_kernel_size - 1, 0))
    mixed = torch.conv1d(padded, layer.conv1d.weight.double(), groups=layer.conv_dim).T
    q, k, v = torch.nn.functional.silu(mixed)[None].split([32, 32, 128], dim=2)
    g = -layer.A_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)
    operands = q[:, :, None], k[:, :, None], v.unflatten(2, (2, 64)), g[None], b.sigmoid()[None]
    o = gated_delta_rule(*operands, use_qk_l2norm_in_kernel=True)[0][0]
    normed = torch.rms_norm(o, [64], layer.norm.weight.double(), layer.norm.eps).flatten(1)
    return (normed * torch.nn.functional.silu(z)) @ layer.out_proj.weight.double().T


def assert_batches(layer, batches, calls):
    """Each batch is the ops that it takes, and its requests, each with its text."""
    for ops, *pairs in batches:
        requests = [request for request, _ in pairs]
        pieces = [whole[r.start : r.start + r.tokens] for r, whole in pairs]
        calls.clear()
        out = trial.forward(layer, describe(layer, requests), torch.cat([*pieces, text(2)]))
        assert [name for name, _ in calls] == ops
        assert not out[-2:].any()  # as in a piece of a CUDA graph
        for (r, whole), end in zip(pairs, accumulate(map(len, pieces)), strict=True):
            wanted = expected_outputs(layer, whole[: r.start + r.tokens])[r.start :]
            assert relative_error(out[end - r.tokens : end], wanted) < 5e-3


@pytest.mark.parametrize("interleaved", [False, True])
def test_chunks_checkpoints_mixed_steps_and_decodes(served, interleaved, calls):
    """Row 5 resumes from the checkpoint of row 1, and row 6 from that of row 2."""
    x, y, z, both = text(141), text(71), text(2), [STEP, PREFILL]
    batches = [
        ([PREFILL], (Request(75, 1, 0, (64, 5)), x), (Request(3, 2, 0), y)),
        (both, (Request(1, 2, 3), y), (Request(64, 1, 75), x), (Request(9, 5, 64), x)),
        (both, (Request(1, 1, 139), x), (Request(65, 2, 4, (64, 6)), y)),
        ([STEP], (Request(1, 5, 73), x), (Request(1, 6, 68), y), (Request(1, 2, 69), y)),
        # A new prompt of one token, and a longer piece, between decodes.
        (
            *(both, (Request(1, 1, 140), x), (Request(1, 7, 0), z)),
            *((Request(4, 5, 74), x), (Request(1, 2, 70), y)),
        ),
    ]
    assert_batches(served(gqa_interleaved_layout=interleaved), batches, calls)


def test_drafts_are_rolled_back(served, with_drafts, calls):
    x, y = text(12), text(9)
    wrong = torch.cat([x[:7], text(1)])
    batches = [
        ([PREFILL], (Request(5, 1, 0), x)),
        ([STEP, PREFILL], (Request(3, 1, 5, accepted=1), wrong), (Request(4, 4, 0), y)),
        ([STEP], (Request(3, 1, 7, accepted=2), x), (Request(1, 4, 4, accepted=1), y)),
        (
            *([STEP, PREFILL], (Request(2, 1, 10, accepted=3), x), (Request(1, 7, 0), x)),
            (Request(1, 4, 5, accepted=1), y),
        ),
    ]
    assert_batches(served(**with_drafts), batches, calls)


def test_vllm_keeps_its_overlap_of_the_projections(plugin, make_layer, engine, monkeypatch, calls):
    """The interpreter cannot run vLLM's kernels in bf16, so this layer has no trial."""
    if not hasattr(qwen, "execute_in_parallel"):
        pytest.skip("this release has none")
    overlap = mock.Mock(side_effect=lambda first, others, *_, **__: (first(), [others[0]()]))
    monkeypatch.setattr(qwen, "execute_in_parallel", overlap)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(engine.model_config, "dtype", torch.bfloat16)
    layer, x = make_layer(_ba_stream=object(), _ba_events=(None, None)).bfloat16(), text(5)
    layer.serve()
    out = trial.forward(layer, describe(layer, [Request(5, 1, 0)]), x.bfloat16())
    assert overlap.called and [name for name, _ in calls] == [PREFILL]
    assert relative_error(out, expected_outputs(layer, x.bfloat16())) < 2e-2


def test_the_padding_of_a_decode_leaves_the_null_row_alone(served):
    layer = served()
    before = [pool.clone() for pool in layer.kv_cache]
    batch = describe(layer, [Request(1, 3), Request(0, 0, 0), Request(0, 0, 0)])
    out = trial.forward(layer, batch, text(3))
    assert out[0].any() and not out[1:].any()
    for pool, old in zip(layer.kv_cache, before, strict=True):
        assert (pool != old).flatten(1).any(1).nonzero().tolist() == [[3]]


@pytest.mark.parametrize("accepted", [0, 1])
def test_a_graph_finds_each_groups_next_batch_where_it_found_the_first(
    served, engine, request, monkeypatch, accepted
):
    layer = served(**request.getfixturevalue("with_drafts") if accepted else {})
    monkeypatch.setattr(engine.compilation_config, "max_cudagraph_capture_size", 8)
    builders = []

    def kept(*args):
        builders.append(builder := Builder(*args))
        builder.use_full_cuda_graph = True
        builder.spec_state_indices_tensor = torch.empty(8, 3, dtype=torch.int32)
        return builder

    captured = describe(layer, [Request(1, 1, accepted=accepted)] * 2, kept).steps
    requests = [Request(1 + accepted, 4, accepted=2 * accepted), Request(0, 0, 0)]
    other_group = describe(layer, requests)
    builders[0].update_block_table(other_group, torch.tensor([[7, 8, 9], [0, 0, 0]]), None)
    assert captured.rows.tolist() == ([[7, 8, 9], [0, 0, 0]] if accepted else [7, 0])
    if accepted:
        assert (captured.bounds.tolist(), captured.accepted.tolist()) == ([0, 2, 2], [2, 1])


def test_the_log_says_what_is_served(plugin, make_layer, log):
    load_model(make_layer(), make_layer())
    (line,) = log("INFO")
    assert "runs the gated delta net in 2 layers. Left to vLLM: all else" in line
    assert not log("WARNING")


def assert_left_to_vllm(layers, log, calls, why):
    key = envs.compile_factors()["TILEWRIGHT_VLLM"]
    load_model(*layers)
    (line,), (warning,), layer = log("INFO"), log("WARNING"), layers[0]
    assert "runs nothing in this model" in line and why in line and why in warning
    if isinstance(layer, DeltaNet):
        assert envs.compile_factors()["TILEWRIGHT_VLLM"] != key
    calls.clear()
    batch = describe(layer, [Request(1, 3)], gdn_attn.GDNAttentionMetadataBuilder)
    assert trial.forward(layer, batch, text(1)).any()
    assert not calls


def test_other_arithmetic_stays_with_vllm(plugin, make_layer, monkeypatch, log, calls):
    original = Layer._output_projection
    monkeypatch.setattr(Layer, "_output_projection", lambda self, o, z: original(self, o, 2 * z))
    why = "the output of a decode differs from ours"
    assert_left_to_vllm([make_layer(), make_layer()], log, calls, why)


def test_another_signature_stays_with_vllm(load_plugins, make_layer, monkeypatch, log, calls):
    original = Layer.forward_cuda

    def forward_cuda(self, hidden_states, gate=None):
        return original(self, hidden_states)

    monkeypatch.setattr(Layer, "forward_cuda", forward_cuda)
    load_plugins(TILEWRIGHT_VLLM="1")
    assert_left_to_vllm([make_layer()], log, calls, "hidden_states, gate)")


def test_a_layer_that_our_cuda_kernels_decline_stays_with_vllm(plugin, make_layer, log, calls):
    assert_left_to_vllm([make_layer(backend="cuda")], log, calls, "it needs an NVIDIA GPU")


def test_metadata_that_we_do_not_know_stays_with_vllm(plugin, make_layer, monkeypatch, log, calls):
    fields = [("rewind_to", int, dataclasses.field(default_factory=lambda: 1))]
    newer = dataclasses.make_dataclass("Newer", fields, bases=(gdn_attn.GDNAttentionMetadata,))
    monkeypatch.setattr(gdn_attn, "GDNAttentionMetadata", newer)
    assert_left_to_vllm([make_layer()], log, calls, "its metadata sets rewind_to")


@pytest.fixture
def invariant(load_plugins):
    load_plugins(TILEWRIGHT_VLLM="1", VLLM_BATCH_INVARIANT="1")


def test_invariant_mode_takes_fp32_states_unless_told_otherwise(invariant, make_layer, engine):
    engine.cache_config.mamba_ssm_cache_dtype = "auto"
    load_model(layer := make_layer())
    assert layer.kv_cache[1].dtype == torch.float32
    assert layer.get_attn_backend() is Backend and Backend.supports_batch_invariance()

    engine.cache_config.mamba_ssm_cache_dtype = "float16"
    load_model(layer := make_layer())
    assert "needs --mamba-ssm-cache-dtype float32" in layer.obstacle


def test_invariant_mode_refuses_a_cut_that_is_not_aligned(served, request):
    layer = served()
    request.addfinalizer(lambda: tilewright.set_batch_invariant(False))
    tilewright.set_batch_invariant(True)
    assert describe(layer, [Request(1, 2, 70), Request(9, 1, 64)]).prompts
    with pytest.raises(RuntimeError, match=r"multiple of 64 tokens.*\[70\]"):
        describe(layer, [Request(9, 1, 70)])


@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize("budget", [64, 100, 129, 1000])
def test_a_prompts_last_token_takes_the_same_op_under_any_budget(block, budget):
    for tokens in range(2, 400):
        ends = [0]
        while (start := ends[-1]) < tokens:
            ends.append(cut(start, min(start + budget, tokens), tokens, block))
            assert ends[-1] > start
        assert not any(end % 64 for end in ends[:-1])
        assert (ends[-2] == tokens - 1) == (tokens % 64 == 1)
        if block:
            pieces = pairwise(ends[:-1])
            assert all(end % block == 0 or start // block == end // block for start, end in pieces)
