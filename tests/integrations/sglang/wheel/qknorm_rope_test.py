"""Our QK-norm + RoPE in the real SGLang's attention layers, and behind its diffusion kernel."""

from tests.integrations.sglang.wheel import layers, support

# isort: split

import sys
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.diffusion.rope import qknorm_rope_jit
from sglang.multimodal_gen.runtime.platforms import plugins as diffusion_plugins
from sglang.srt.configs.qwen3_5 import Qwen3_5TextConfig
from sglang.srt.configs.qwen3_next import Qwen3NextConfig
from sglang.srt.layers.attention import fused_set_kv_buffer
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.models.qwen3 import Qwen3Attention
from sglang.srt.models.qwen3_5 import Qwen3_5AttentionDecoderLayer
from sglang.srt.models.qwen3_moe import Qwen3MoeAttention
from sglang.srt.models.qwen3_next import Qwen3HybridAttentionDecoderLayer
from sglang.srt.runtime_context import get_exec
from transformers import Qwen3MoeConfig

from kernels.qknorm_rope import reference
from kernels.workload import relative_error
from tests.integrations.sglang.wheel.layers import DEVICE, normal
from tests.integrations.support import ROPE
from tilewright.integrations.sglang._report import report

pytest_plugins = layers.PLUGINS
pytestmark = pytest.mark.usefixtures("on_this_device")

HIDDEN, HEADS, KV_HEADS, DIM, TOKENS, POSITIONS = 64, 4, 2, 128, 9, 4096
MROPE = {"rope_type": "default", "mrope_section": [24, 20, 20]}
ROPES = {
    "plain": None,
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024},
    "mrope": MROPE,
    "interleaved": MROPE | {"mrope_interleaved": True},
}


def qwen3(scaling=None, kind=Qwen3Attention, **options):
    sizes = {"head_dim": DIM, "max_position_embeddings": POSITIONS, "rms_norm_eps": 1e-6}
    return layers.build(kind, HIDDEN, HEADS, KV_HEADS, rope_scaling=scaling, **sizes, **options)


def qwen3_moe(scaling=None):
    return qwen3(scaling, Qwen3MoeAttention, config=Qwen3MoeConfig())


def hybrid(kind, config_kind, **options):
    config = config_kind(
        hidden_size=HIDDEN, num_attention_heads=HEADS, num_key_value_heads=KV_HEADS, head_dim=DIM,
        max_position_embeddings=POSITIONS, intermediate_size=64, num_experts=2,
        num_experts_per_tok=1, moe_intermediate_size=64, shared_expert_intermediate_size=64,
        full_attention_interval=4, **options,
    )  # fmt: skip
    with mock.patch(f"{kind.__module__}.append_stages", return_value=(None, None)):
        return layers.build(kind, config, 3)


def qwen3_next(**options):
    return hybrid(Qwen3HybridAttentionDecoderLayer, Qwen3NextConfig, **options)


class Attention:
    """A back end that keeps what it is given, and returns q."""

    def __init__(self):
        self.token_to_kv_pool = MHATokenToKVPool(
            size=32, page_size=1, dtype=torch.bfloat16, head_num=KV_HEADS, head_dim=DIM,
            layer_num=1, device=DEVICE.type, enable_memory_saver=False, enable_alt_stream=False,
        )  # fmt: skip

    def forward(self, q, k, v, layer, batch, save_kv_cache):
        self.q, self.k, self.v, self.saves = (
            q.unflatten(1, (HEADS, DIM)).clone(),
            k,
            v,
            save_kv_cache,
        )
        return q.clone()


def attend(layer, hidden, positions, slots=None):
    tokens, backend = torch.zeros(len(hidden)), Attention()
    batch = ForwardBatch(ForwardMode.EXTEND, 1, tokens, tokens[:1], tokens[:1], slots, len(hidden))
    with forward_context(ForwardContext(backend)):
        backend.out = getattr(layer, "self_attention", layer)(positions, hidden, batch)
    return backend


def draw_inputs(layer, tokens=TOKENS):
    rows = [3] if getattr(layer.rotary_emb, "mrope_section", None) else []
    return normal(tokens, HIDDEN), torch.randint(POSITIONS, [*rows, tokens]).to(DEVICE)


def assert_right(layer, got, hidden, positions):
    rope, gated = layer.rotary_emb, getattr(layer, "attn_output_gate", False)
    q, k, v = (
        layer.qkv_proj(hidden)[0]
        .unflatten(1, (-1, DIM))
        .tensor_split([-2 * KV_HEADS, -KV_HEADS], 1)
    )
    options = {name: getattr(rope, name, None) for name in ("mrope_section", "mrope_interleaved")}
    expected = reference.qknorm_rope(
        *(
            q[:, :: 1 + gated],
            k,
            layer.q_norm.weight,
            layer.k_norm.weight,
            rope.cos_sin_cache,
            positions,
        ),
        is_neox=True,
        weight_offset=float("Gemma" in type(layer.q_norm).__name__),
        **options,
    )
    for ours, exact in zip((got.q, got.k), expected, strict=True):
        assert relative_error(ours, exact) < 4e-3
    assert torch.equal(got.v, v)


@pytest.mark.parametrize(
    "make",
    [
        *(pytest.param(lambda s=s: qwen3(s), id=f"dense-{name}") for name, s in ROPES.items()),
        *(pytest.param(lambda s=s: qwen3_moe(s), id=f"moe-{name}") for name, s in ROPES.items()),
        pytest.param(qwen3_next, id="next"),
        pytest.param(lambda: qwen3_next(attn_output_gate=False), id="next-ungated"),
    ],
)
def test_attention_gets_the_right_heads(plugin, log, calls, make):
    layer = make()
    inputs = draw_inputs(layer)
    untouched = attend(layer, *inputs).out
    support.load_model(layer)
    assert "runs QK-norm + RoPE in 1 layer" in log("INFO")[0] and not log("WARNING")
    calls.clear()
    got = attend(layer, *inputs)
    assert [name for name, _ in calls] == [ROPE] and got.saves
    assert_right(layer, got, *inputs)
    assert relative_error(got.out, untouched) < 2e-2


def test_the_moe_stores_its_cache_in_the_same_call(plugin, calls, monkeypatch):
    monkeypatch.setattr(fused_set_kv_buffer, "_is_cuda", True)
    (layer,) = support.load_model(qwen3_moe())
    inputs, slots = draw_inputs(layer), torch.randperm(32)[:TOKENS].to(DEVICE)
    calls.clear()
    got = attend(layer, *inputs, slots)
    assert [name for name, _ in calls] == ["qknorm_rope_store"] and not got.saves
    assert_right(layer, got, *inputs)
    for cache, rows in zip(got.token_to_kv_pool.get_kv_buffer(0), (got.k, got.v), strict=True):
        assert torch.equal(cache, torch.zeros_like(cache).index_copy(0, slots, rows))


@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_it_compiles_whole(plugin, calls, tokens):
    (layer,) = support.load_model(qwen3())
    hidden, positions = draw_inputs(layer, tokens)
    expected = layer.forward_prepare_native(positions, hidden, None)
    compiled = torch.compile(layer.forward_prepare_native, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(positions, hidden, None), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("bag", "flags", "why"),
    [
        ("kernel", {"enable_fused_qk_norm_rope": False}, "you chose"),
        ("kernel", {"enable_nvidia_megakernel": True}, "you chose the megakernel"),
        ("deterministic", {"enable_deterministic_inference": True}, "own bits"),
    ],
)
def test_flags_keep_it_with_sglang(plugin, log, calls, bag, flags, why):
    layer = qwen3()
    with getattr(get_exec(), bag).override(**flags):
        support.load_model(layer)
    attend(layer, *draw_inputs(layer))
    assert not calls and why in log("INFO")[0]


def test_says_why_other_layers_stay(plugin, log, calls):
    dynamic = qwen3({"rope_type": "dynamic", "factor": 2.0})
    support.load_model(
        dynamic, hybrid(Qwen3_5AttentionDecoderLayer, Qwen3_5TextConfig, rope_parameters=MROPE)
    )
    (line,) = log("INFO")
    assert "has a DynamicNTKScalingRotaryEmbedding" in line and "one kernel there" in line
    assert not calls


@pytest.mark.parametrize(
    ("make", "name", "edit", "difference"),
    [
        (
            qwen3,
            "forward_prepare_native",
            (r"forward_batch\):", "forward_batch, scale=1):"),
            "scale",
        ),
        (qwen3, "forward_prepare_native", (r"return \(q, k, v\)", "return (q, k, 2 * v)"), "its v"),
        (qwen3_moe, "apply_qk_norm_rope", ("k_norm=self.k_norm", "k_norm=self.q_norm"), "its k"),
        (qwen3_next, "forward_prepare_native", ("q, gate = torch", "gate, q = torch"), "its q"),
    ],
)
def test_a_release_that_differs_keeps_its_layer(plugin, log, rewrite, make, name, edit, difference):
    layer = make()
    layers.rewrite_method(rewrite, type(layer), name, edit)
    support.load_model(layer)
    (warning,) = log("WARNING")
    assert difference in warning and name not in vars(layer)
    assert layer.attn.rotary_emb in (None, layer.rotary_emb)


@pytest.fixture
def load_diffusion_plugins(installed, monkeypatch):
    """Runs the loader of SGLang's diffusion servers, and gives the kernel that models call."""

    def theirs(q, k, q_weight, k_weight, cos_sin_cache, positions, *, is_neox, eps=1e-6, **_):
        new = reference.qknorm_rope(
            q, k, q_weight, k_weight, cos_sin_cache, positions, is_neox=is_neox, eps=eps
        )
        q.copy_(new[0]), k.copy_(new[1])

    original = qknorm_rope_jit.fused_inplace_qknorm_rope
    kernel = mock.create_autospec(
        original, side_effect=theirs if DEVICE.type == "cpu" else original
    )
    monkeypatch.setattr(qknorm_rope_jit, "fused_inplace_qknorm_rope", kernel)
    monkeypatch.syspath_prepend(installed)

    def load(switch):
        monkeypatch.setenv("TILEWRIGHT_SGLANG", switch)
        diffusion_plugins.apply_plugin_hooks()
        return qknorm_rope_jit.fused_inplace_qknorm_rope

    load.kernel = kernel
    with torch.no_grad():
        yield load
    diffusion_plugins._reset_lifecycle_for_tests()
    diffusion_plugins.HookRegistry.reset()
    sys.modules.pop("tilewright.integrations.sglang._qknorm_rope.diffusion", None)
    report.clear()


def diffusion_inputs():
    q, k, _ = normal(TOKENS, 3, HEADS, DIM).unbind(1)
    table, positions = normal(20, DIM, dtype=torch.float32), torch.arange(TOKENS, device=DEVICE) + 7
    return q, k, *normal(2, DIM), table, positions


def test_diffusion_is_inert_without_the_variable(load_diffusion_plugins):
    assert load_diffusion_plugins("0") is load_diffusion_plugins.kernel


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("is_neox", [False, True])
def test_diffusion_models_call_ours(load_diffusion_plugins, log, calls, is_neox, compiled):
    kernel, inputs = load_diffusion_plugins("1"), diffusion_inputs()
    if compiled:
        torch.compiler.reset()
        kernel = torch.compile(kernel, backend="aot_eager", fullgraph=True)
    expected = reference.qknorm_rope(*inputs, is_neox=is_neox, eps=0.1)
    kernel(*inputs, is_neox=is_neox, eps=0.1, head_dim=DIM, rope_dim=DIM)
    for ours, exact in zip(inputs, expected, strict=False):
        assert relative_error(ours, exact) < 4e-3
    assert len(calls) == 2 and load_diffusion_plugins.kernel.call_count == 1  # with the trial
    assert "runs the diffusion models'" in log("INFO")[0]


@pytest.mark.parametrize("option", [{"round_norm_before_rope": True}, {"rope_dim": DIM // 2}])
def test_other_forms_stay_with_the_diffusion_kernel(load_diffusion_plugins, calls, option):
    load_diffusion_plugins("1")(*diffusion_inputs(), is_neox=False, **option)
    assert not calls and option.items() <= load_diffusion_plugins.kernel.call_args.kwargs.items()


def test_a_diffusion_kernel_that_differs_keeps_its_calls(load_diffusion_plugins, log):
    load_diffusion_plugins.kernel.side_effect = lambda *_, **__: None
    kernel, inputs = load_diffusion_plugins("1"), diffusion_inputs()
    before = inputs[0].clone()
    for _ in range(2):
        kernel(*inputs, is_neox=False)
    (warning,) = log("WARNING")
    assert "its result differs" in warning and torch.equal(inputs[0], before)
