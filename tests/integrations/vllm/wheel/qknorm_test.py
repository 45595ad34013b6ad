"""The real vLLM's attention layers against fp64, with PyTorch in FlashAttention's place."""

import random
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers import linear, rotary_embedding
from vllm.model_executor.layers.attention import attention
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models import gemma2, gemma3, llama, mistral, qwen3, qwen3_moe
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends import flash_attn

from kernels.workload import relative_error
from tests.integrations.support import counts
from tilewright.integrations.vllm._linear import judging

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "flash_attention", "plugin")

HIDDEN, HEADS, KV_HEADS, D, BLOCKS, BLOCK = 48, 4, 2, 32, 5, 16
E4M3 = torch.float8_e4m3fn
ROPE = {"rope_type": "default", "rope_theta": 100.0}
MROPE = ROPE | {"mrope_section": [8, 4, 4], "mrope_interleaved": True}
LLAMA_3_ROPE = ROPE | {"rope_type": "llama3", "original_max_position_embeddings": 64}
LLAMA_3_ROPE |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SIZES = {"hidden_size": HIDDEN, "num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_dim": D}


def gemma(**options):
    kinds = {"layer_types": ["full_attention"], "rope_parameters": {"full_attention": ROPE}}
    config = SimpleNamespace(
        **kinds, query_pre_attn_scalar=D, attention_bias=False, rms_norm_eps=1e-6
    )
    return gemma3.Gemma3Attention(config, max_position_embeddings=99, **options)


MODELS = {
    "qwen3": lambda **given: qwen3.Qwen3Attention(rope_parameters=ROPE, max_position=99, **given),
    "qwen3_vl": lambda **given: qwen3.Qwen3Attention(
        rope_parameters=MROPE, max_position=99, **given
    ),
    "qwen3_moe": lambda **given: qwen3_moe.Qwen3MoeAttention(rope_parameters=ROPE, **given),
    "gemma3": gemma,
}


def like_llama(kind, head_dim, rope=ROPE, scaling=None, **options):
    config = SimpleNamespace(head_dim=head_dim, rope_parameters=rope, llama_4_scaling=scaling)
    return kind(config, max_position_embeddings=99, **options)


def gemma_2(**options):
    config = SimpleNamespace(rope_parameters=ROPE, query_pre_attn_scalar=D, attention_bias=False)
    vars(config).update(layer_types=["full_attention"], sliding_window=None)
    return gemma2.Gemma2Attention(config, max_position_embeddings=99, **options)


def qwen_2(head_dim, hidden_size, **options):
    if not find_spec(module := "vllm.model_executor.models.qwen2"):
        pytest.skip("this release runs Qwen2 on its Transformers back end")
    kind = import_module(module).Qwen2Attention
    return kind(HEADS * head_dim, rope_parameters=ROPE, max_position=99, **options)


WITHOUT_NORMS = {
    "llama": partial(like_llama, llama.LlamaAttention),
    "llama3": partial(like_llama, llama.LlamaAttention, rope=LLAMA_3_ROPE),
    "mistral": partial(like_llama, mistral.MistralAttention),
    "gemma2": gemma_2,
    "qwen2": qwen_2,
}


def write_cache(k, v, k_cache, v_cache, slots, dtype, k_scale, v_scale):
    live = (slots >= 0).nonzero()[:, 0]
    for new, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        new = (new / scale).to(E4M3).view(torch.uint8) if dtype == "fp8" else new
        cache[slots[live] // BLOCK, slots[live] % BLOCK] = new[live]


def set_up(impl, heads, head_size, scale, kv_heads, slopes, window, cache_dtype, *_, **__):
    vars(impl).update(head_size=head_size, attn_type="decoder", kv_cache_dtype=cache_dtype)
    impl.supports_quant_query_input = False


@pytest.fixture
def flash_attention(engine, monkeypatch):
    """Its attention hands the query on."""
    impl = flash_attn.FlashAttentionImpl
    monkeypatch.setattr(
        attention, "get_attn_backend", lambda *_, **__: flash_attn.FlashAttentionBackend
    )
    monkeypatch.setattr(impl, "__init__", set_up)
    monkeypatch.setattr(impl, "forward", lambda _, __, q, *___, output, **____: output.copy_(q))
    monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", write_cache, raising=False)
    plain = staticmethod(torch.nn.functional.linear)
    monkeypatch.setattr(linear.LinearBase, "cpu_linear", plain, raising=False)
    monkeypatch.setattr(engine.compilation_config, "static_forward_context", {})
    monkeypatch.setattr(engine.compilation_config, "custom_ops", ["none"])
    monkeypatch.setattr(engine.model_config, "is_mm_prefix_lm", False, raising=False)


@pytest.fixture
def invariant(flash_attention, engine, monkeypatch):
    """As with no compiler."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(engine.compilation_config, "custom_ops", ["all"])
    monkeypatch.setattr(RotaryEmbedding, "forward_cpu", RotaryEmbedding.forward_native)
    monkeypatch.setattr(rotary_embedding, "_ROPE_DICT", {})
    monkeypatch.setattr(judging, "BACKEND", "torch")


def make(engine, model="qwen3", prefix="layers.0", **options):
    with set_default_torch_dtype(DTYPE):
        layer = (MODELS | WITHOUT_NORMS)[model](
            **SIZES, **options, cache_config=engine.cache_config, prefix=prefix
        )
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=generator) / parameter.ndim**3)
    layer.attn._k_scale.fill_(0.5), layer.attn._v_scale.fill_(0.25)
    return layer


def exact(layer, x, positions):
    """The output, and what each token's slot should hold."""
    bias = 0 if layer.qkv_proj.bias is None else layer.qkv_proj.bias
    qkv = (x.double() @ layer.qkv_proj.weight.double().T + bias).unflatten(1, (-1, D))
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
    rows = torch.tensor([0, 1, 2] * 4 + [0] * 4)
    each = positions[rows].T if positions.ndim == 2 else positions[:, None]
    frequencies = 100.0 ** (-torch.arange(0, D, 2).double() / D)
    if "Llama3" in type(layer.rotary_emb).__name__:
        kept = ((64 * frequencies / (2 * torch.pi) - 1) / 3).clamp(0, 1)
        frequencies *= kept + (1 - kept) / 8
    turn = torch.exp(1j * each * frequencies)[:, None]

    def rotated(heads, name):
        if norm := getattr(layer, name, None):
            weight = norm.weight.double() + isinstance(layer, gemma3.Gemma3Attention)
            heads = torch.rms_norm(heads, [D], weight, 1e-6)
        turned = torch.complex(*heads.chunk(2, 2)) * turn
        return torch.cat([turned.real, turned.imag], 2)

    output = rotated(q, "q_norm").flatten(1) @ layer.o_proj.weight.double().T
    return output, torch.cat([rotated(k, "k_norm"), v], 2)


def assert_right(layer, tokens=9, *, rows=(), padding=2, slotless=0, run=None, seed=0):
    """`padding` tokens have the slot -1, and `slotless` ones after them none at all."""
    attn, generator = layer.attn, torch.Generator().manual_seed(seed)
    x = torch.randn(tokens + padding + slotless, layer.hidden_size, generator=generator).to(DTYPE)
    positions = torch.randint(99, [*rows, len(x)], generator=generator)
    live = torch.randperm(BLOCKS * BLOCK, generator=generator)[:tokens]
    slots = torch.cat([live, torch.full([padding], -1)])
    cache = torch.zeros(BLOCKS, BLOCK, KV_HEADS, 2 * D, dtype=attn.kv_cache_torch_dtype)
    attn.kv_cache = cache.transpose(1, 2)
    context = ForwardContext({attn.layer_name: attn}, None, {attn.layer_name: slots})
    with override_forward_context(context):
        output = (layer if run is None else run)(positions, x)

    expected, entries = (one[:tokens] for one in exact(layer, x, positions))
    assert relative_error(output[:tokens], expected) < 3e-3
    held, is_fp8 = cache.flatten(0, 1), cache.itemsize == 1
    if is_fp8:
        held = held.view(E4M3).float() * torch.tensor([0.5, 0.25]).repeat_interleave(D)
    assert relative_error(held[live], entries) < (0.04 if is_fp8 else 2e-3)
    assert held.flatten(1).any(1).sum() == tokens


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("model", MODELS)
def test_each_model(model, cache, engine, calls, log, monkeypatch):
    monkeypatch.setattr(engine.cache_config, "cache_dtype", cache)
    load_model(layer := make(engine, model))
    assert "runs QK-norm + RoPE in 1 layer." in log("INFO")[-1] and not log("WARNING")
    calls.clear()
    assert_right(layer)
    assert_right(layer, rows=[3] * (model == "qwen3_vl"), slotless=3)
    assert counts(calls) == {"qknorm_rope_store": 2}


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("model", WITHOUT_NORMS)
def test_each_model_without_norms(model, cache, invariant, engine, calls, log, monkeypatch):
    monkeypatch.setattr(engine.cache_config, "cache_dtype", cache)
    load_model(layer := make(engine, model))
    assert "runs RoPE + the cache write in 1 layer" in log("INFO")[-1] and not log("WARNING")
    calls.clear()
    assert_right(layer, slotless=3)
    assert counts(calls)["qknorm_rope_store"] == 1


@pytest.mark.parametrize(("mode", "custom_ops"), [("0", "all"), ("1", "none")])
def test_rope_alone_needs_the_mode_and_no_inductor(
    mode, custom_ops, invariant, engine, log, monkeypatch
):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", mode)
    monkeypatch.setattr(engine.compilation_config, "custom_ops", [custom_ops])
    load_model(layer := make(engine, "llama"))
    assert "RoPE" not in log("INFO")[-1] and "forward" not in vars(layer)


def test_queries_that_are_scaled_by_position_stay_with_vllm(invariant, engine, log):
    scaling = {"original_max_position_embeddings": 50, "beta": 0.1}
    load_model(layer := make(engine, "mistral", scaling=scaling))
    assert "in 1 layer (it scales its queries by their positions)" in log("INFO")[-1]
    assert "forward" not in vars(layer)


def test_norms_that_are_fused_are_not_counted_again(invariant, engine, log):
    load_model(make(engine))
    assert "QK-norm + RoPE in 1" in log("INFO")[-1] and "RMS norm" not in log("INFO")[-1]


@pytest.mark.parametrize("seed", range(8))
def test_any_step(seed, engine):
    rng = random.Random(seed)
    load_model(layer := make(engine, rng.choice([*MODELS])))
    extra = {"padding": rng.randint(0, 5), "slotless": rng.randint(0, 2)}
    assert_right(layer, rng.randint(1, BLOCKS * BLOCK), seed=seed, **extra)


def test_compiled_as_vllm_compiles(engine, calls):
    load_model(layer := make(engine))
    options = {"enable_auto_functionalized_v2": False}
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, options=options)
    calls.clear()
    for tokens in 9, 30:
        assert_right(layer, tokens, run=compiled)
    assert counts(calls) == {"qknorm_rope_store": 2}


def test_a_dummy_run_needs_no_cache(engine):
    load_model(layer := make(engine))
    x, positions = torch.randn(3, HIDDEN).to(DTYPE), torch.arange(3)
    with override_forward_context(ForwardContext({layer.attn.layer_name: layer.attn}, None, {})):
        assert relative_error(layer(positions, x), exact(layer, x, positions)[0]) < 3e-3


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("kv_sharing_target_layer_name", "other", "it writes no cache"),
        ("kv_cache_dtype", "fp8_e5m2", "its cache is fp8_e5m2"),
        ("_k_scale", torch.ones(KV_HEADS), "its cache has a scale for each head"),
        ("impl", SimpleNamespace(), "its attention is SimpleNamespace"),
    ],
)
def test_what_stays_with_vllm(name, value, why, engine, log):
    layer = make(engine)
    setattr(layer.attn, name, value)
    load_model(layer)
    assert f"Left to vLLM: QK-norm + RoPE in 1 layer ({why})" in log("INFO")[-1]
    assert "forward" not in vars(layer)


def test_a_rope_with_two_tables_is_named_in_the_log(engine, log, monkeypatch):
    monkeypatch.setattr(engine.model_config, "max_model_len", 99, raising=False)
    factors = dict.fromkeys(["short_factor", "long_factor"], [1.0] * (D // 2))
    rope = ROPE | factors | {"rope_type": "longrope", "original_max_position_embeddings": 50}
    load_model(qwen3.Qwen3Attention(rope_parameters=rope, max_position=99, **SIZES, prefix="l.0"))
    assert "in 1 layer (its RoPE is Phi3LongRoPEScaledRotaryEmbedding)" in log("INFO")[-1]
    assert not log("WARNING")


def test_a_forward_that_something_else_put_on_a_later_layer_is_kept(engine, log):
    first, second = (make(engine, prefix=f"layers.{index}") for index in range(2))
    second.forward = theirs = lambda positions, hidden_states: hidden_states
    load_model(first, second)
    assert second.forward is theirs and "forward" in vars(first)
    assert "in 1 layer (something else has replaced its forward)" in log("INFO")[-1]


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        ((r"attn\(q, k, v\)", "attn(q * 2, k, v)"), "its query differs"),
        ((r"attn\(q, k, v\)", "attn(q, v, k)"), "its cache differs"),
        ((r"return output", "return output.clamp(-1e4, 1e4)"), "its forward uses clamp"),
        ((r"\) -> ", ", gate=None) -> "), "its forward takes positions, hidden_states, gate"),
    ],
)
def test_a_release_that_differs_is_left_alone(edit, why, engine, log, rewrite):
    rewrite(qwen3.Qwen3Attention, "forward", edit)
    load_model(layer := make(engine))
    (warning,) = log("WARNING")
    assert f"leaves QK-norm + RoPE to vLLM: {why}" in warning and "forward" not in vars(layer)
