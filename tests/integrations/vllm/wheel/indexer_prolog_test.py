"""The plug-in's prolog, in the real vLLM's sparse attention layer, up to its attention."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel.support import load_lazily

# isort: split
from triton.runtime import interpreter
from vllm import envs
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.models.deepseek_v32 import attention
from vllm.utils.torch_utils import set_default_torch_dtype

from kernels.indexer import fp8, pages
from kernels.indexer.reference import Weights
from kernels.workload import relative_error
from tests.integrations.support import counts
from tests.integrations.vllm.linear_stand_ins import stand_in_for_quantised_layers
from tests.integrations.vllm.wheel.indexer_stand_ins import CPU
from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._indexer import trial
from tools.serve_bench.formats import FORMATS

pytest_plugins = [
    "tests.integrations.support",
    "tests.integrations.vllm.wheel.support",
    "tests.integrations.vllm.wheel.indexer_stand_ins",
]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "hopper", "plugin")

HIDDEN, RANK, HEADS, TOP_K = 256, 256, 16, 48
SIZES = {
    "hidden_size": HIDDEN,
    "q_lora_rank": RANK,
    "kv_lora_rank": 64,
    "num_attention_heads": 2,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64,
    "v_head_dim": 64,
    "rms_norm_eps": 1e-6,
    "index_topk": TOP_K,
    "index_n_heads": HEADS,
    "index_head_dim": 128,
    "num_hidden_layers": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
}
STEP = [(1, 200), (1, 7), (3, 70)]
FP8 = Fp8Config(True, weight_block_size=[128, 128])


def without_a_back_end(layer, *, prefix, **sizes):
    """For `MLAAttention.__init__`, as sparse attention has none on a CPU."""
    torch.nn.Module.__init__(layer)
    off = ["use_pcp", "use_shardq", "pcp_shard_decode_requests", "supports_dense_mha_prefill"]
    vars(layer).update(sizes, **dict.fromkeys(off, False), dcp_manager=None, hisparse_cache=None)
    vars(layer).update(layer_name=prefix, kv_cache=None, kv_cache_dtype="auto", _k_scale_float=1.0)
    layer._k_scale = layer._q_scale = torch.ones(1, dtype=torch.float32)
    layer.W_UK_T = torch.randn(2, 64, 64)
    layer.impl = SimpleNamespace(prepare_for_batch=id, record_logical_topk_ready=lambda: None)


def converting_as_a_gpu(convert):
    """The interpreter loses the carry when it rounds to e4m3, which halves some values."""

    def rightly(values, source, target, rounding):
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(values, source, target, rounding)
        return torch.tensor(values).clamp(-448, 448).to(fp8.E4M3).view(torch.uint8).numpy()

    return rightly


@pytest.fixture
def hopper(engine, on_the_cpu, monkeypatch):
    monkeypatch.setattr(engine.model_config, "dtype", torch.bfloat16)
    monkeypatch.setattr(engine, "quant_config", FP8)
    monkeypatch.setattr(attention.MLAAttention, "__init__", without_a_back_end)
    plain = staticmethod(torch.nn.functional.linear)  # which packs no weight
    monkeypatch.setattr(linear.LinearBase, "cpu_linear", plain, raising=False)
    convert = converting_as_a_gpu(interpreter._convert_float)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    stand_in_for_quantised_layers(monkeypatch.setattr)


def draw(layer, seed):
    """Writes new weights where the old ones were, as vLLM's reloading does."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    for one in layer.modules():
        if isinstance(one, linear.LinearBase):
            weight = normal(one.weight.shape) * torch.linspace(0.02, 0.1, len(one.weight))[:, None]
            is_fp8 = one.weight.dtype == torch.float8_e4m3fn
            tensors = FORMATS["fp8"].encode(weight)[0] if is_fp8 else {"weight": weight}
            for name, tensor in tensors.items():
                getattr(one, name).data.copy_(tensor)
    for parameter in layer.indexer.k_norm.parameters():
        parameter.data.copy_(normal(128))


def loaded(engine, **options):
    def layers():
        config, buffer = SimpleNamespace(**SIZES, **options), torch.empty(99, TOP_K).int()
        with set_default_torch_dtype(torch.bfloat16):
            layer = attention.DeepseekV32Attention(engine, config, "layers.0", buffer)
        layer._vllm_config = engine
        draw(layer, 0)
        for one in layer.fused_qkv_a_proj, layer.q_b_proj, layer.o_proj, layer.indexer.wq_b:
            if one.weight.dtype == torch.float8_e4m3fn:
                one.quant_method.process_weights_after_loading(one)
        yield layer

    return load_lazily(layers())[0]


def run(layer, requests):
    """Returns the input, the positions and the slots. The last token is padding."""
    cache, metadata = layer.indexer.k_cache, trial.describe(layer.indexer, requests, CPU)
    cache.kv_cache = trial.arguments(layer.indexer, requests, CPU)["kv_cache"]
    layer.kv_cache = torch.zeros(*cache.kv_cache.shape[:2], 128, dtype=torch.bfloat16)
    own = [(row, torch.arange(keys - new, keys)) for row, (new, keys) in enumerate(requests)]
    slots = [metadata.block_table[row, at // 64] * 64 + at % 64 for row, at in own]
    slots = torch.cat([*slots, torch.tensor([-1])])
    positions = torch.cat([*(at for _, at in own), torch.tensor([0])])
    x = torch.randn(len(slots), HIDDEN, generator=torch.Generator().manual_seed(1)).bfloat16()
    step = {cache.prefix: metadata, layer.layer_name: None}
    layer.topk_indices_buffer.fill_(12345)
    context = ForwardContext({layer.layer_name: layer}, step, dict.fromkeys(step, slots))
    with override_forward_context(context):
        layer(positions, x)
    return x, positions, slots


def exact(layer, x, positions):
    """The weighted queries and the keys, in fp64 from the layer's weights as they now are."""
    indexer, (cos, sin) = layer.indexer, layer.indexer_rope_emb.cos_sin_cache.chunk(2, 1)
    of_x = indexer.wk_weights_proj.weight.T.split([128, HEADS], 1)
    of_q = indexer.wq_b.weight.T, indexer.wq_b.weight_scale_inv.T
    latent = layer.fused_qkv_a_proj(x)[0][:, :RANK].double()
    given = {
        "w": Weights(*of_q, *of_x, indexer.k_norm.weight, indexer.k_norm.bias, None, None),
        "q_norm": torch.rms_norm(latent, [RANK], eps=1e-6),
        "q_norm_scale": torch.ones(len(x), RANK // 128),
        "is_neox": not layer._index_rope_interleave,
    }
    q, k, weights = fp8.project(given | {"x": x, "cos": cos, "sin": sin, "positions": positions})
    return q * weights[:, :, None], k[:, 0]


def assert_right(layer, calls, step=STEP):
    calls.clear()
    x, positions, slots = run(layer, step)
    queries, keys = exact(layer, x, positions)
    searches = [call for name, call in calls if name == "indexer_topk"]
    got = torch.cat([call.q.float() * call.head_weights[:, :, None] for call in searches])
    assert relative_error(got, queries[:-1]) < 0.06
    codes, scales = (
        p.flatten(0, 2)[slots[:-1]] for p in pages.parts(layer.indexer.k_cache.kv_cache)
    )
    assert relative_error(codes.float() * scales, keys[:-1]) < 0.04
    assert not layer.skip_topk
    return counts(calls)["indexer_prolog"]


@pytest.mark.parametrize("interleave", [False, True], ids=["deepseek", "glm5"])
def test_a_mixed_step_before_and_after_reloading(interleave, engine, calls, log):
    layer = loaded(engine, indexer_rope_interleave=interleave)
    assert not log("WARNING")
    assert "the indexer's prolog of few tokens in 1 layer and" in log("INFO")[-1]
    assert assert_right(layer, calls) == 1
    draw(layer, 2)
    assert assert_right(layer, calls) == 1


@pytest.mark.parametrize(("tokens", "prologs"), [(32, 1), (33, 0)])
def test_larger_steps_keep_vllms_own(tokens, prologs, engine, calls):
    assert assert_right(loaded(engine), calls, [(1, 200), (tokens - 2, 70)]) == prologs


def test_a_second_model_is_served_once(engine, calls):
    loaded(engine)
    engine.compilation_config.static_forward_context.clear()
    assert assert_right(loaded(engine), calls) == 1


def test_a_layer_that_reuses_a_selection_keeps_it(engine, calls):
    layer = loaded(engine)
    layer.skip_topk = True
    calls.clear()
    run(layer, STEP)
    assert "indexer_prolog" not in counts(calls)
    assert layer.skip_topk and (layer.topk_indices_buffer == 12345).all()


def test_vllms_own_selection_gets_a_cleared_buffer(engine, calls):
    layer = loaded(engine)
    calls.clear()
    run(layer, [(4, 9)])
    assert counts(calls)["indexer_prolog"] == 1 and "indexer_topk" not in counts(calls)
    assert (layer.topk_indices_buffer[:4] >= 0).sum(1).tolist() == [6, 7, 8, 9]


def test_a_dummy_run_is_vllms(engine, calls):
    layer = loaded(engine)
    calls.clear()
    with override_forward_context(ForwardContext({layer.layer_name: layer}, None, {})):
        layer(torch.arange(2), torch.ones(2, HIDDEN, dtype=torch.bfloat16))
    assert "indexer_prolog" not in counts(calls)


@pytest.mark.parametrize(
    ("owner", "name", "value", "why"),
    [
        (lambda engine: engine, "quant_config", None, "its wq_b is not"),
        (lambda engine: envs, "VLLM_BATCH_INVARIANT", True, "in batch-invariant mode"),
        (lambda engine: engine, "lora_config", object(), "its projections may have adapters"),
        (lambda engine: engine.offload_config.prefetch, "offload_group_size", 2, "its weights may"),
    ],
)
def test_what_stays_with_vllm(owner, name, value, why, engine, calls, log, monkeypatch):
    monkeypatch.setattr(owner(engine), name, value)
    layer = loaded(engine)
    assert f"the indexer's prolog of few tokens in 1 layer ({why}" in log("INFO")[-1]
    calls.clear()
    run(layer, STEP)
    assert "indexer_prolog" not in counts(calls) and "indexer_topk" in counts(calls)


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (("n_head \\*\\* \\(-0.5\\)", "n_head ** -1.0"), "a weighted query"),
        (("= self.indexer.k_norm.bias", "= -self.indexer.k_norm.bias"), "a cached key"),
    ],
)
def test_a_release_that_computes_otherwise_is_left_alone(edit, what, engine, calls, log, rewrite):
    rewrite(attention.DeepseekV32Attention, "forward", edit)
    layer = loaded(engine)
    assert f"leaves the indexer's prolog of few tokens to vLLM: {what} differs" in log("WARNING")[0]
    calls.clear()
    run(layer, STEP)
    assert "indexer_prolog" not in counts(calls)


def test_it_can_be_undone(engine, calls):
    layer = loaded(engine)
    integration.unregister()
    calls.clear()
    run(layer, STEP)
    assert "indexer_prolog" not in counts(calls)
