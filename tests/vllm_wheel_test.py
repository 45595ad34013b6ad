"""The plug-in inside the real vLLM, on its CPU platform. vLLM's Triton kernels are interpreted."""

import os
import subprocess
import sys
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

if find_spec("vllm") is None:
    pytest.skip("needs vLLM, which //tests:vllm_wheel provides", allow_module_level=True)

# vLLM reads these as it is imported. With no visible device it still loads its Triton kernels.
os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "tilewright",
    "VLLM_TARGET_DEVICE": "cpu",
}

import transformers
import vllm
from vllm import distributed, envs, plugins
from vllm.config import LoRAConfig, VllmConfig, set_current_vllm_config
from vllm.lora import layers as lora_layers
from vllm.lora.ops import triton_ops
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform

from kernels.gated_delta_rule.reference import gated_delta_rule
from kernels.workload import relative_error
from tilewright._runtime import modes
from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._punica import Punica

pytest_plugins = ["tests.engines_support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine")

DTYPE, WIDTH, VOCABULARY, MAX_RANK, MAX_TOKENS = torch.float16, 64, 128, 16, 32
ID_OF_SLOT = [7, None, 3, 9]
RANK_OF_SLOT = {0: 16, 2: 5, 3: 8}
TOKEN_IDS = (3, 3, 0, 7, 9, 9, 0, 3)
SAMPLE_IDS = (3, 0, 7, 9)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """vLLM's configuration for a small Qwen3-Next, and a process group of one."""
    folder = tmp_path_factory.mktemp("engine")
    config = VllmConfig()
    config.model_config = SimpleNamespace(
        hf_text_config=transformers.Qwen3NextConfig(), dtype=DTYPE, head_dtype=DTYPE, is_moe=False
    )
    with set_current_vllm_config(config), torch.no_grad():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        yield config
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder into which pip has installed this project, with its entry point."""
    site = tmp_path_factory.mktemp("site")
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", f"--target={site}"]
    project = Path(__file__).parents[1]
    subprocess.check_call([sys.executable, "-m", "pip", "install", *options, project])
    return site


@pytest.fixture
def load_plugins(installed, monkeypatch):
    """Runs vLLM's loader as a new process would, with these variables."""

    def load(**variables):
        monkeypatch.setattr(plugins, "plugins_loaded", False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        plugins.load_general_plugins()

    monkeypatch.delenv("TILEWRIGHT_VLLM", raising=False)
    monkeypatch.syspath_prepend(installed)
    yield load
    integration.unregister()


@pytest.fixture
def plugin(load_plugins):
    load_plugins(TILEWRIGHT_VLLM="1")


def lora_config(**options):
    return LoRAConfig(MAX_RANK, max_loras=len(ID_OF_SLOT), lora_dtype=DTYPE, **options)


def make_wrapper(kind=get_punica_wrapper):
    return kind(MAX_TOKENS, 8, "cpu", lora_config=lora_config())


def assign(wrapper, tokens=TOKEN_IDS, is_prefill=True):
    mapping = lora_layers.LoRAMapping(tokens, SAMPLE_IDS, is_prefill)
    wrapper.update_metadata(mapping, ID_OF_SLOT, len(ID_OF_SLOT) + 1, VOCABULARY)


def patchable():
    owners = (current_platform, CustomOp, lora_layers.BaseLayerWithLoRA)
    return [*(dict(vars(owner)) for owner in owners), dict(op_registry_oot), envs.compile_factors()]


@pytest.mark.parametrize("variables", [{}, {"TILEWRIGHT_VLLM": "0"}])
def test_the_plugin_is_found_and_inert_by_default(load_plugins, variables):
    before = patchable()
    load_plugins(**variables)
    assert plugins.load_plugins_by_group("vllm.general_plugins") == {
        "tilewright": integration.register
    }
    assert type(make_wrapper()) is PunicaWrapperCPU
    assert patchable() == before


def test_loading_twice_is_undone_at_once(load_plugins):
    before = patchable()
    for _ in range(2):
        load_plugins(TILEWRIGHT_VLLM="1")
        assert type(make_wrapper()).__bases__ == (Punica, PunicaWrapperCPU)
    assert envs.compile_factors() != before[-1]
    integration.unregister()
    assert patchable() == before
    assert type(make_wrapper()) is PunicaWrapperCPU
    assert type(gdn.ChunkGatedDeltaRule()) is gdn.ChunkGatedDeltaRule


def test_a_new_process_imports_no_layer_until_vllm_does(installed):
    code = f"""
import sys
from vllm.config.logging import LoggingConfig
from vllm.logger import configure_logging
from vllm.plugins import load_general_plugins
configure_logging(LoggingConfig())
load_general_plugins()
assert not [name for name in sys.modules if "lora.layers" in name or "mamba.gdn" in name]
import {gdn.__name__}
from vllm.model_executor.custom_op import op_registry_oot
print(sys.modules["tilewright"].__file__, *op_registry_oot.values())
"""
    variables = os.environ | {"PYTHONPATH": str(installed), "TILEWRIGHT_VLLM": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
    assert "tilewright replaced the punica wrapper and ChunkGatedDeltaRule" in output
    assert str(installed) in output
    assert "TilewrightChunkGatedDeltaRule" in output


def test_speculative_decoding_keeps_vllms_wrapper(plugin, monkeypatch):
    assert isinstance(make_wrapper(), Punica)
    monkeypatch.setattr(vllm.config.get_current_vllm_config(), "speculative_config", object())
    assert not isinstance(make_wrapper(), Punica)


def test_another_release_is_refused(load_plugins, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.3.3")
    with pytest.raises(RuntimeError, match=r"vllm must be version 0\.33\.x, got 0\.3\.3"):
        load_plugins(TILEWRIGHT_VLLM="1")
    assert type(make_wrapper()) is PunicaWrapperCPU


def test_batch_invariance_follows_vllms(load_plugins):
    load_plugins(TILEWRIGHT_VLLM="1", VLLM_BATCH_INVARIANT="1")
    assert modes.batch_invariant
    integration.unregister()
    assert not modes.batch_invariant


def filled(layer):
    for weight in layer.parameters():
        weight.normal_(std=0.1)
    if hasattr(layer, "quant_method"):
        layer.quant_method.process_weights_after_loading(layer)
    return layer


def dense(kind, *sizes):
    return lambda: filled(kind(WIDTH, *sizes, bias=False, params_dtype=DTYPE))


QKV, ROW = dense(linear.QKVParallelLinear, 16, 4, 2), dense(linear.RowParallelLinear, 48)
GATE_UP = dense(linear.MergedColumnParallelLinear, [48, 48])
# Each layer's class, its base, and the widths of an adapter's matrices.
LINEAR = {
    "replicated": ("ReplicatedLinearWithLoRA", dense(linear.ReplicatedLinear, 48), [48]),
    "column": ("ColumnParallelLinearWithLoRA", dense(linear.ColumnParallelLinear, 48), [48]),
    "row": ("RowParallelLinearWithLoRA", ROW, [48]),
    "gate_up": ("MergedColumnParallelLinearWithLoRA", GATE_UP, [48, 48]),
    "qkv": ("MergedQKVParallelLinearWithLoRA", QKV, [64, 32, 32]),
    "qkv_in_one": ("QKVParallelLinearWithLoRA", QKV, [128]),
    "row_sharded": ("RowParallelLinearWithShardedLoRA", ROW, [48]),
    "qkv_sharded": ("MergedQKVParallelLinearWithShardedLoRA", QKV, [64, 32, 32]),
}


def load_adapters(layer, widths, depth=WIDTH):
    """In a merged layer, slot 3 leaves the second slice alone."""
    for slot, rank in RANK_OF_SLOT.items():
        a = [torch.randn(rank, depth).to(DTYPE) / 8 for _ in widths]
        b = [torch.randn(width, rank).to(DTYPE) / 4 for width in widths]
        if len(widths) > 1 and slot == 3:
            a[1] = b[1] = None
        layer.set_lora(slot, *((a, b) if len(widths) > 1 else (a[0], b[0])))


def linear_layer(name, wrapper):
    kind, base, widths = LINEAR[name]
    torch.manual_seed(1)
    layer = getattr(lora_layers, kind)(base())
    layer.create_lora_weights(len(ID_OF_SLOT), lora_config(fully_sharded_loras="sharded" in name))
    layer.set_mapping(wrapper)
    load_adapters(layer, widths)
    return layer


def assert_same_rows(got, expected, ids, bare):
    """Base rows keep their bits. The others agree far more closely than the adapters move them."""
    base = torch.tensor(ids) == 0
    assert torch.equal(got[base], bare[base])
    miss, move = ((other.float() - expected.float()).norm(dim=1) for other in (got, bare))
    assert (miss[~base] < 5e-3 * move[~base]).all()


@pytest.mark.parametrize("is_prefill", [True, False])
@pytest.mark.parametrize("name", LINEAR)
def test_linear_layers_match_the_cpu_wrapper(plugin, name, is_prefill, calls):
    x, outputs = torch.randn(len(TOKEN_IDS), WIDTH).to(DTYPE), []
    for wrapper in (make_wrapper(), make_wrapper(PunicaWrapperCPU)):
        layer = linear_layer(name, wrapper)
        assign(wrapper, is_prefill=is_prefill)
        outputs.append(layer(x)[0])
    assert_same_rows(*outputs, TOKEN_IDS, layer.base_layer(x)[0])
    ops = [op for op, _ in calls if op != "lora_plan_update"]
    assert ops == (["lora_shrink", "lora_expand"] if "sharded" in name else ["lora_apply"])


def test_layers_pass_their_true_ranks(plugin, calls):
    wrapper = make_wrapper()
    layer, x = linear_layer("qkv", wrapper), torch.randn(len(TOKEN_IDS), WIDTH).to(DTYPE)
    layer.reset_lora(0)
    assign(wrapper)
    layer(x)
    assert calls[-1][1].ranks.T.tolist() == [[0, 0, 0], [16, 16, 16], [5, 5, 5], [8, 0, 8]]


def test_embeddings_match_the_cpu_wrapper(plugin, calls):
    base = filled(VocabParallelEmbedding(VOCABULARY, WIDTH, DTYPE))
    tokens, outputs = torch.randint(VOCABULARY, [len(TOKEN_IDS)]), []
    for wrapper in (make_wrapper(), make_wrapper(PunicaWrapperCPU)):
        torch.manual_seed(1)
        layer = lora_layers.VocabParallelEmbeddingWithLoRA(base)
        layer.create_lora_weights(len(ID_OF_SLOT), lora_config())
        layer.set_mapping(wrapper)
        load_adapters(layer, [WIDTH], depth=VOCABULARY)
        assign(wrapper)
        outputs.append(layer(tokens))
    assert_same_rows(*outputs, TOKEN_IDS, base(tokens))
    assert [call.ranks.tolist() for op, call in calls if op == "lora_expand"] == [[[16, 16, 5, 8]]]


@pytest.mark.parametrize("head_dtype", [DTYPE, torch.float32])
def test_logits_match_the_cpu_wrapper(plugin, engine, head_dtype, monkeypatch, calls):
    monkeypatch.setattr(engine.model_config, "head_dtype", head_dtype)
    head = filled(ParallelLMHead(VOCABULARY, WIDTH, params_dtype=DTYPE))
    base, outputs = LogitsProcessor(VOCABULARY), []
    x = torch.randn(len(SAMPLE_IDS), WIDTH).to(DTYPE)
    for wrapper in (make_wrapper(), make_wrapper(PunicaWrapperCPU)):
        torch.manual_seed(1)
        layer = lora_layers.LogitsProcessorWithLoRA(base, WIDTH, DTYPE, x.device, None)
        layer.create_lora_weights(len(ID_OF_SLOT), lora_config())
        layer.set_mapping(wrapper)
        load_adapters(layer, [VOCABULARY])
        assign(wrapper)
        outputs.append(layer(head, x))
    assert outputs[0].dtype == head_dtype
    assert_same_rows(*outputs, SAMPLE_IDS, base(head, x))
    assert ("lora_apply" in dict(calls)) == (head_dtype == DTYPE)


def test_on_top_of_the_gpu_wrapper_a_padded_batch_matches_it(plugin):
    """Ours must also keep the metadata that vLLM's MoE kernels read."""
    ours = type("Ours", (Punica, PunicaWrapperGPU), {})
    wrappers = make_wrapper(ours), make_wrapper(PunicaWrapperGPU)
    x, outputs = torch.randn(len(TOKEN_IDS) + 4, WIDTH).to(DTYPE), []
    for wrapper in wrappers:
        layer = linear_layer("qkv", wrapper)
        assign(wrapper, (7,) * MAX_TOKENS)
        assign(wrapper)
        outputs.append(layer(x)[0])
    assert_same_rows(*outputs, (*TOKEN_IDS, 0, 0, 0, 0), layer.base_layer(x)[0])
    metadata = [wrapper.token_mapping_meta.meta_args(len(TOKEN_IDS), False) for wrapper in wrappers]
    torch.testing.assert_close(*metadata)


def test_a_layer_traced_once_serves_later_steps(plugin, calls):
    wrapper = make_wrapper()
    layer = linear_layer("qkv", wrapper)
    no_guards = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    compiled = torch.compile(layer, fullgraph=True, options=no_guards)
    for step, (ids, rows) in enumerate([((0,) * 5, 5), (TOKEN_IDS, 16), ((9,), 1), ((3, 7), 2)]):
        if step == 3:
            layer.reset_lora(0)
        assign(wrapper, ids)
        x = torch.randn(rows, WIDTH).to(DTYPE)
        if step == 0:
            torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            got = compiled(x)[0]
        assert not any(ids) or calls[-1][1].ranks[0, 0] == (0 if step == 3 else MAX_RANK)
        assert relative_error(got, layer(x)[0]) < 2e-3
        assert (relative_error(got, layer.base_layer(x)[0]) > 0.1) == any(ids)


def test_the_same_calls_work_with_either_import():
    x, ids = torch.randn(6, WIDTH).to(DTYPE), torch.tensor([1, 1, -1, 3, 0, 1])
    a = [torch.randn(4, MAX_RANK, WIDTH).to(DTYPE) / 8 for _ in range(2)]
    b = [torch.randn(4, 32, MAX_RANK).to(DTYPE) for _ in range(2)]
    start, results = torch.randn(6, 72).to(DTYPE), []
    for kernels in (integration, triton_ops):
        meta = kernels.LoRAKernelMeta.make(max_loras=4, max_num_tokens=6, device="cpu")
        meta.prepare_tensors(ids)
        arguments = meta.meta_args(token_nums=6, specialize_active_lora=False)
        hidden, added, replaced = torch.ones(2, 6, MAX_RANK), start.clone(), start.clone()
        kernels.lora_shrink(x, a, hidden, *arguments, 0.5)
        kernels.lora_expand(hidden, b, added, *arguments, offset_start=8, add_inputs=True)
        kernels.lora_expand(hidden, b[::-1], replaced, *arguments)  # vLLM keeps one offset for b
        results.append([hidden, added, replaced])
    assert relative_error(*results) < 2e-3


def delta_rule_inputs(tokens):
    q, k = torch.nn.functional.normalize(torch.randn(2, 1, tokens, 1, 32), dim=-1).to(DTYPE)
    g, beta = torch.rand(2, 1, tokens, 2)
    return {
        "q": q,
        "k": k,
        "v": torch.randn(1, tokens, 2, 64).to(DTYPE),
        "g": -g / 50,
        "beta": beta,
    }


def test_the_delta_rule_op_is_ours_and_is_called_like_vllms(load_plugins, calls):
    """vLLM's prefill kernels do not run in the interpreter, so the oracle stands in for them."""

    def parameters(method):
        return [(each.name, each.default) for each in signature(method).parameters.values()]

    theirs = gdn.ChunkGatedDeltaRule()
    load_plugins(TILEWRIGHT_VLLM="1")
    ours = gdn.ChunkGatedDeltaRule()
    assert parameters(ours.forward) == parameters(theirs.forward_cuda)
    assert ours.gdn_prefill_backend == theirs.gdn_prefill_backend

    inputs, state, bounds = delta_rule_inputs(75), torch.randn(2, 2, 64, 32), [0, 70, 75]
    got = ours(
        **inputs,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=torch.tensor(bounds, dtype=torch.int32),
        use_qk_l2norm_in_kernel=False,
    )
    expected = gated_delta_rule(**inputs, state=state, bounds=bounds, state_v_first=True)
    assert relative_error(got, expected) < 2e-3
    assert [op for op, _ in calls] == ["chunk_gated_delta_rule"]


def test_vllms_decode_continues_from_our_prefill(plugin):
    """State 0 is its padding, so the sequence lives in state 1."""
    inputs = delta_rule_inputs(10)
    A_log, dt_bias = torch.full([2], -3.0), torch.randn(2)
    decay, beta = torch.randn(2, 1, 10, 2)
    inputs |= {"g": -A_log.exp() * torch.nn.functional.softplus(decay + dt_bias)}
    inputs |= {"beta": beta.sigmoid()}
    prompt = {name: value[:, :9] for name, value in inputs.items()}
    pool = torch.zeros(2, 2, 64, 32)
    _, pool[1:] = gdn.ChunkGatedDeltaRule()(
        **prompt, initial_state=pool[1:], output_final_state=True
    )
    o, _ = gdn.fused_sigmoid_gating_delta_rule_update(
        **{name: inputs[name][:, 9:] for name in "qkv"},
        A_log=A_log,
        dt_bias=dt_bias,
        a=decay[0, 9:],
        b=beta[0, 9:],
        initial_state=pool,
        inplace_final_state=True,
        cu_seqlens=torch.tensor([0, 1], dtype=torch.int32),
        ssm_state_indices=torch.tensor([1], dtype=torch.int32),
        use_qk_l2norm_in_kernel=True,
    )
    expected_o, expected_state = gated_delta_rule(**inputs, use_qk_l2norm_in_kernel=True)
    assert relative_error([o, pool[1:]], [expected_o[:, 9:], expected_state.mT]) < 3e-3
