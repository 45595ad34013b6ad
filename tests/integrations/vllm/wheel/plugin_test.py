"""The plug-in's loading and its LoRA, inside the real vLLM."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
import vllm
from vllm import envs, plugins
from vllm.config import LoRAConfig
from vllm.lora import layers as lora_layers
from vllm.lora.ops import triton_ops
from vllm.lora.punica_wrapper import get_punica_wrapper
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU
from vllm.lora.punica_wrapper.punica_gpu import PunicaWrapperGPU
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.platforms import current_platform
from vllm.v1.worker.encoder_cudagraph import EncoderCudaGraphManager
from vllm.v1.worker.worker_base import WorkerWrapperBase

from kernels.workload import relative_error
from tests import harness
from tilewright._runtime import modes
from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._lora import layers
from tilewright.integrations.vllm._lora import wrapper as our_wrapper
from tilewright.integrations.vllm._lora.punica import Punica

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine")

WIDTH, VOCABULARY, MAX_RANK, MAX_TOKENS = 64, 128, 16, 32
ID_OF_SLOT = [7, None, 3, 9]
RANK_OF_SLOT = {0: 16, 2: 5, 3: 8}
TOKEN_IDS = (3, 3, 0, 7, 9, 9, 0, 3)
SAMPLE_IDS = (3, 0, 7, 9)


class OnGpuWrapper(Punica, PunicaWrapperGPU):
    pass


def lora_config(**options):
    return LoRAConfig(MAX_RANK, max_loras=len(ID_OF_SLOT), lora_dtype=DTYPE, **options)


def make_wrapper(kind=get_punica_wrapper):
    return kind(MAX_TOKENS, 8, "cpu", lora_config=lora_config())


def assign(wrapper, tokens=TOKEN_IDS, is_prefill=True):
    mapping = lora_layers.LoRAMapping(tokens, SAMPLE_IDS, is_prefill)
    wrapper.update_metadata(mapping, ID_OF_SLOT, len(ID_OF_SLOT) + 1, VOCABULARY)


def patchable():
    owners = (current_platform, PluggableLayer, lora_layers.BaseLayerWithLoRA, WorkerWrapperBase)
    owners += (EncoderCudaGraphManager,)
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


def test_a_new_process_imports_no_layer_until_vllm_does(installed):
    """As under `vllm.LLM`, the plug-in is loaded before vLLM has set its logging up."""
    code = """
import sys, types, torch
from vllm.plugins import load_general_plugins
load_general_plugins()
assert not [name for name in sys.modules if "lora.layers" in name or "mamba.gdn" in name]
import vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn
from vllm.model_executor.custom_op import op_registry_oot
print(sys.modules["tilewright"].__file__, *op_registry_oot.values())

from vllm.config import VllmConfig
from vllm.logger import configure_logging
from vllm.v1.worker.worker_base import WorkerWrapperBase
wrapper = WorkerWrapperBase()
wrapper.vllm_config = VllmConfig()
configure_logging(wrapper.vllm_config.logging_config)
wrapper.worker = types.SimpleNamespace(load_model=lambda: None, get_model=torch.nn.Identity)
wrapper.load_model()
"""
    output = harness.run_python(code, PYTHONPATH=str(installed), TILEWRIGHT_VLLM="1")
    assert str(installed) in output
    assert "TilewrightQwenGatedDeltaNetAttention" in output
    assert output.count("runs nothing in this model") == 1


def test_speculative_decoding_is_served(plugin, monkeypatch):
    monkeypatch.setattr(vllm.config.get_current_vllm_config(), "speculative_config", object())
    assert isinstance(make_wrapper(), Punica)


@pytest.mark.parametrize("on_towers", [False, True])
def test_only_a_tower_with_lora_leaves_its_graphs(plugin, on_towers, log):
    make_wrapper()
    graphs = object.__new__(EncoderCudaGraphManager)
    graphs.config = SimpleNamespace(modalities=["image"])
    graphs.vllm_config = SimpleNamespace(
        lora_config=lora_config(enable_tower_connector_lora=on_towers)
    )
    assert not graphs.supports_modality("video")
    assert graphs.supports_modality("image") != on_towers
    assert len(log("INFO")) == on_towers


def test_a_release_is_not_judged_by_its_number(load_plugins, monkeypatch, log):
    monkeypatch.setattr(vllm, "__version__", "7.0.0")
    load_plugins(TILEWRIGHT_VLLM="1")
    assert isinstance(make_wrapper(), Punica)
    assert not log("WARNING")


def a_new_argument(monkeypatch):
    original = PunicaWrapperCPU.add_lora_logits

    def add_lora_logits(self, y, x, lora_a_stacked, lora_b_stacked, scale, rows=None, **kwargs):
        original(self, y, x, lora_a_stacked, lora_b_stacked, scale)

    monkeypatch.setattr(PunicaWrapperCPU, "add_lora_logits", add_lora_logits)
    return "add_lora_logits takes (y, x, lora_a_stacked, lora_b_stacked, scale, rows)"


def a_new_keyword_for_kwargs(monkeypatch):
    source = inspect.getsource
    monkeypatch.setattr(inspect, "getsource", lambda x: source(x).replace("add_input=", "gated="))
    monkeypatch.setattr(layers, "_calls", layers._calls.__wrapped__)
    return "passes gated to add_expand"


def other_arithmetic(monkeypatch):
    original = PunicaWrapperCPU._apply_shrink
    halved = lambda self, y, x, a, scale: original(self, y, x, a, scale / 2)  # noqa: E731
    monkeypatch.setattr(PunicaWrapperCPU, "_apply_shrink", halved)
    return "add_shrink differs from ours by 100%"


def a_lost_attribute(monkeypatch):
    monkeypatch.delattr(PunicaWrapperCPU.__base__, "sampler_indices")
    return "sampler_indices"


@pytest.mark.parametrize(
    "change", [a_new_argument, a_new_keyword_for_kwargs, other_arithmetic, a_lost_attribute]
)
def test_a_release_that_differs_keeps_its_own_wrapper(plugin, change, monkeypatch, log):
    difference = change(monkeypatch)
    wrappers = [make_wrapper(), make_wrapper()]
    assert {type(wrapper) for wrapper in wrappers} == {PunicaWrapperCPU}
    (warning,) = log("WARNING")
    assert difference in warning
    load_model(linear_layer("row", wrappers[0]))
    (line,) = log("INFO")
    assert "runs nothing in this model. Left to vLLM: LoRA in 1 layer (" in line
    assert difference in line


def test_the_trial_passes_against_the_gpu_wrapper_too(monkeypatch):
    monkeypatch.setattr(our_wrapper, "_Replaced", PunicaWrapperGPU)
    monkeypatch.setattr(our_wrapper, "TilewrightPunicaWrapper", OnGpuWrapper)
    our_wrapper.require_compatible(torch.device("cpu"))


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


def with_adapters(layer, wrapper, widths, k=WIDTH, **options):
    """In a merged layer, slot 3 leaves the second slice alone."""
    layer.create_lora_weights(len(ID_OF_SLOT), lora_config(**options))
    layer.set_mapping(wrapper)
    for slot, rank in RANK_OF_SLOT.items():
        a = [torch.randn(rank, k).to(DTYPE) / 8 for _ in widths]
        b = [torch.randn(width, rank).to(DTYPE) / 4 for width in widths]
        if len(widths) > 1 and slot == 3:
            a[1] = b[1] = None
        layer.set_lora(slot, *((a, b) if len(widths) > 1 else (a[0], b[0])))
    return layer


def linear_layer(name, wrapper):
    kind, base, widths = LINEAR[name]
    torch.manual_seed(1)
    layer = getattr(lora_layers, kind)(base())
    return with_adapters(layer, wrapper, widths, fully_sharded_loras="sharded" in name)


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
    wrappers = make_wrapper(), make_wrapper(PunicaWrapperCPU)
    calls.clear()
    for wrapper in wrappers:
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
    base = filled(vocab_parallel_embedding.VocabParallelEmbedding(VOCABULARY, WIDTH, DTYPE))
    tokens, outputs = torch.randint(VOCABULARY, [len(TOKEN_IDS)]), []
    for wrapper in (make_wrapper(), make_wrapper(PunicaWrapperCPU)):
        torch.manual_seed(1)
        layer = lora_layers.VocabParallelEmbeddingWithLoRA(base)
        with_adapters(layer, wrapper, [WIDTH], k=VOCABULARY)
        assign(wrapper)
        outputs.append(layer(tokens))
    assert_same_rows(*outputs, TOKEN_IDS, base(tokens))
    assert dict(calls)["lora_expand"].ranks.tolist() == [[16, 16, 5, 8]]


@pytest.mark.parametrize("head_dtype", [DTYPE, torch.float32])
def test_logits_match_the_cpu_wrapper(plugin, engine, head_dtype, monkeypatch, calls):
    monkeypatch.setattr(engine.model_config, "head_dtype", head_dtype)
    head = filled(vocab_parallel_embedding.ParallelLMHead(VOCABULARY, WIDTH, params_dtype=DTYPE))
    base, outputs = LogitsProcessor(VOCABULARY), []
    x = torch.randn(len(SAMPLE_IDS), WIDTH).to(DTYPE)
    for wrapper in (make_wrapper(), make_wrapper(PunicaWrapperCPU)):
        torch.manual_seed(1)
        layer = lora_layers.LogitsProcessorWithLoRA(base, WIDTH, DTYPE, x.device, None)
        with_adapters(layer, wrapper, [VOCABULARY])
        assign(wrapper)
        outputs.append(layer(head, x))
    assert outputs[0].dtype == head_dtype
    assert_same_rows(*outputs, SAMPLE_IDS, base(head, x))
    assert calls[-1][0] == ("lora_apply" if head_dtype == DTYPE else "lora_expand")


@pytest.mark.parametrize("rows", [3, len(TOKEN_IDS) + 4], ids=["a drafter's", "padded"])
def test_on_top_of_the_gpu_wrapper_dense_layers_skip_its_sort(plugin, rows, monkeypatch):
    make_wrapper()
    x = torch.randn(rows, WIDTH).to(DTYPE)
    ids, outputs = (*TOKEN_IDS, 0, 0, 0, 0)[:rows], []
    for kind, mapped in ((PunicaWrapperGPU, ids), (OnGpuWrapper, TOKEN_IDS)):
        layer = linear_layer("qkv", wrapper := make_wrapper(kind))
        assign(wrapper, (7,) * MAX_TOKENS)
        assign(wrapper, mapped)
        outputs.append(layer(x)[0])
        monkeypatch.setattr(triton_ops.LoRAKernelMeta, "prepare_tensors", None)  # it syncs
    assert_same_rows(*outputs[::-1], ids, layer.base_layer(x)[0])


def test_a_layer_that_needs_vllms_kernels_gets_their_metadata(plugin, log):
    make_wrapper()
    wrappers = make_wrapper(OnGpuWrapper), make_wrapper(PunicaWrapperGPU)
    kind = "ClassificationHeadWithLoRA"
    other = object.__new__(getattr(lora_layers, kind))
    torch.nn.Module.__init__(other)
    other.lora_b_stacked = ()
    other.punica_wrapper = wrappers[0]
    for wrapper in wrappers:
        assign(wrapper)
    metadata = [wrapper.token_mapping_meta.meta_args(len(TOKEN_IDS), False) for wrapper in wrappers]
    torch.testing.assert_close(*metadata)
    load_model(linear_layer("row", wrappers[0]), linear_layer("qkv", wrappers[0]), other)
    (line,) = log("INFO")
    assert f"runs LoRA in 2 layers. Left to vLLM: the LoRA of {kind} in 1 layer (" in line


def test_a_layer_traced_once_serves_later_steps(plugin, calls):
    wrapper = make_wrapper()
    layer = linear_layer("qkv", wrapper)
    torch.compiler.reset()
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
