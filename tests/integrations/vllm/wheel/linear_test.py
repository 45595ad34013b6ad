"""vLLM's real quantised linear layers, loaded from checkpoints' tensors, against fp64."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel.support import load_lazily

# isort: split
from vllm import _custom_ops, envs
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import auto_awq, get_quantization_config
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.model_executor.model_loader import reload
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLP
from vllm.model_executor.models.llama import LlamaMLP
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

from kernels.workload import relative_error
from tests.integrations.vllm.linear_stand_ins import (
    stand_in_for_dequantising,
    stand_in_for_quantised_layers,
)
from tilewright.integrations import vllm as integration
from tilewright.integrations.vllm._linear import four_bit, judging, product
from tools.serve_bench import formats
from tools.serve_bench.formats import FORMATS

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "hopper", "plugin")

K, N = 256, 384
SERVED = [name for name in FORMATS if name != "int8-zeros"]
ONE_OF_EACH = ["fp8", "fp8-channel", "int8", "awq"]


def tolerance(name):
    """For rounding the activations to fp8 or int8, or only the result to bf16."""
    return 0.045 if "8" in name else 0.005


@pytest.fixture
def hopper(engine, monkeypatch):
    monkeypatch.setattr(engine.model_config, "dtype", torch.bfloat16)
    stand_in_for_quantised_layers(monkeypatch.setattr)


@pytest.fixture
def invariant(hopper, plugin, load_plugins, monkeypatch):
    integration.unregister()
    load_plugins(VLLM_BATCH_INVARIANT="1")
    stand_in_for_dequantising(monkeypatch.setattr)


@pytest.fixture
def products(monkeypatch):
    """The rows of each call that reaches our GEMM."""
    rows, gemm = [], product.gemm

    def counted(a, *others, **options):
        rows.append(len(a))
        return gemm(a, *others, **options)

    for module in product, four_bit:
        monkeypatch.setattr(module, "gemm", counted)
    return rows


def checkpoint(name, seed=0, n=N, bias=True):
    """A layer's tensors, and its function in fp64. Its rows and columns differ in scale."""
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(n, K, generator=generator) / K**0.5
    weight *= torch.linspace(0.5, 2, n)[:, None] * torch.linspace(2, 0.5, K)
    bias = bias * torch.randn(n, generator=generator).bfloat16()
    tensors, weight = FORMATS[name].encode(weight)
    return tensors | {"bias": bias}, lambda x: x.double() @ weight.T + bias


def load(layer, tensors, *shard):
    for name, tensor in tensors.items():
        if (parameter := getattr(layer, name, None)) is not None:
            parameter.weight_loader(parameter, tensor, *shard)


def loaded_with(name, make, fill):
    """Made, filled and processed inside the worker's `load_model`, as in an engine."""

    def modules():
        config = formats.config_of([FORMATS[name]], [])
        config = get_quantization_config(config["quant_method"]).from_config(config)
        with set_default_torch_dtype(torch.bfloat16):
            module = make(quant_config=config, prefix="mlp")
        reload.record_metadata_for_reloading(module)
        fill(module)
        for layer in module.modules():
            if isinstance(layer, linear.LinearBase):
                layer.quant_method.process_weights_after_loading(layer)
        yield module

    return load_lazily(modules())[0]


def loaded(name, n=N):
    tensors, exact = checkpoint(name, n=n)
    make = partial(linear.ColumnParallelLinear, K, n)
    return loaded_with(name, make, partial(load, tensors=tensors)), exact


def inputs(*rows):
    return torch.randn(*rows, K, generator=torch.Generator().manual_seed(1)).bfloat16()


def assert_right(name, layer, exact, *rows):
    x = inputs(*rows)
    y, _ = layer(x)
    assert (y.shape, y.dtype) == (exact(x).shape, x.dtype)
    assert relative_error(y, exact(x)) < tolerance(name)


def prefer(prefix, monkeypatch):
    table = kernels._POSSIBLE_FP8_BLOCK_KERNELS
    chosen = [one for one in table[PlatformEnum.CPU] if one.__name__.startswith(prefix)]
    monkeypatch.setitem(table, PlatformEnum.CPU, chosen)


@pytest.mark.parametrize("name", SERVED)
def test_each_format(name, products, log):
    layer, exact = loaded(name)
    products.clear()
    for rows in (1,), (4, 5), (2000,):
        assert_right(name, layer, exact, *rows)
    assert 20 in products
    assert not log("WARNING")
    assert "products" in log("INFO")[-1].partition("Left to vLLM")[0]


@pytest.mark.parametrize("seed", range(12))
def test_any_format_size_and_batch(seed):
    rng = random.Random(seed)
    name, n = rng.choice(SERVED), 128 * rng.randint(1, 4)
    assert_right(name, *loaded(name, n), rng.randint(1, 4), rng.choice([1, 7, 33, 300]))


@pytest.mark.parametrize("prefix", ["FlashInfer", "DeepGemm", "Cutlass"])
def test_deep_gemm_gets_the_long_steps_back(prefix, products, monkeypatch):
    prefer(prefix, monkeypatch)
    layer, exact = loaded("fp8")
    products.clear()
    for rows in 1, 31, 32:
        assert_right("fp8", layer, exact, rows)
    assert products == [1, 31, *[32] * (prefix == "Cutlass")]


class DoubledMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(2 * self.act_fn(self.gate_up_proj(x)[0]))[0]


@pytest.mark.parametrize("kind", [LlamaMLP, DeepseekV2MLP, DoubledMLP])
def test_an_mlps_silu_joins_the_quantising_unless_it_does_more(kind, log):
    (gate, gated), (up, upped), (down, downed) = (
        checkpoint("fp8", seed, K, bias=False) for seed in range(3)
    )

    def fill(mlp):
        load(mlp.gate_up_proj, gate, 0)
        load(mlp.gate_up_proj, up, 1)
        load(mlp.down_proj, down)

    mlp = loaded_with("fp8", partial(kind, K, K, "silu"), fill)
    x, factor = inputs(7), 1 + (kind is DoubledMLP)
    exact = downed(factor * torch.nn.functional.silu(gated(x)) * upped(x))
    torch.compiler.reset()
    for run in mlp, torch.compile(mlp, backend="aot_eager", fullgraph=True):
        assert relative_error(run(x), exact) < 2 * tolerance("fp8")
    served = log("INFO")[-1].partition("Left to vLLM")[0]
    assert ("SiLU with its quantising" in served) == (kind is not DoubledMLP)


@pytest.mark.parametrize("mode", ["plugin", "invariant"])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_one_trace_serves_any_number_of_rows(name, mode, request):
    request.getfixturevalue(mode)
    (layer, exact), graphs = loaded(name), []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(layer, backend=backend, fullgraph=True)
    for rows in 20, 2000:
        torch._dynamo.mark_dynamic(x := inputs(rows), 0)
        assert relative_error(compiled(x)[0], exact(x)) < tolerance(name)
    assert len(graphs) == 1
    assert "tilewright" in graphs[0].code


@pytest.mark.parametrize("name", SERVED)
def test_in_batch_invariant_mode_every_step_is_ours(name, invariant, products, log):
    layer, exact = loaded(name)
    products.clear()
    for rows in 1, 20, 2000:
        assert_right(name, layer, exact, rows)
    assert products == [1, 20, 2000]
    assert not log("WARNING")
    assert "products in 1 layer" in log("INFO")[-1].partition("Left to vLLM")[0]


def test_in_batch_invariant_mode_a_scale_for_the_whole_batch_stays(invariant, log):
    layer, _ = loaded("fp8-channel")
    kernel = judging.kernel_of(layer)
    vars(kernel).pop("apply_scaled_mm")
    kernel.config.activation_quant_key = quant_utils.kFp8DynamicTensorSym
    load_lazily([layer])
    assert "apply_scaled_mm" not in vars(kernel)
    assert "one scale follows the batch" in log("INFO")[-1].partition("Left to vLLM")[2]


def test_in_batch_invariant_mode_a_failed_trial_leaves_vllm_dequantising(
    invariant, products, monkeypatch, log
):
    monkeypatch.setattr(judging, "BACKEND", "cuda")
    layer, exact = loaded("awq")
    products.clear()
    assert_right("awq", layer, exact, 3)
    assert type(layer.quant_method) is auto_awq.AutoAWQLinearMethod and not products
    assert "int4 products in 1 layer (" in log("INFO")[-1].partition("Left to vLLM")[2]


@pytest.mark.parametrize("mode", ["plugin", "invariant"])
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "gptq", "int4-zeros"])
def test_reloaded_weights_take_the_place_of_the_old(name, mode, request):
    """A CUDA graph holds their addresses."""
    request.getfixturevalue(mode)
    layer, _ = loaded(name)
    addresses = [one.data_ptr() for one in layer.parameters()]
    tensors, exact = checkpoint(name, seed=1)
    reload.initialize_layerwise_reload(layer)
    load(layer, tensors)
    reload.finalize_layerwise_reload(layer, SimpleNamespace(dtype=torch.bfloat16))
    assert_right(name, layer, exact, 20)
    assert [one.data_ptr() for one in layer.parameters()] == addresses


@pytest.mark.parametrize("name", ["gptq", "awq", "int4-zeros"])
def test_four_bits_are_held_once_and_vllm_can_still_read_them(name):
    """MLA reads `kv_b_proj` so."""
    layer, exact = loaded(name)
    assert sum(one.nbytes for one in layer.parameters()) < 0.57 * K * N
    weight, x = quant_utils.get_and_maybe_dequant_weights(layer, torch.bfloat16), inputs(3)
    assert relative_error(x.double() @ weight.double().T + layer.bias, exact(x)) < tolerance(name)


@pytest.mark.parametrize(
    ("name", "n", "why"),
    [
        ("int8-zeros", N, "the activations have zero points"),
        ("fp8-channel", 24, "or N none of 16"),
    ],
)
def test_what_we_do_not_serve_stays_with_vllm(name, n, why, products, log):
    assert_right(name, *loaded(name, n), 20)
    assert not products
    assert why in log("INFO")[-1].partition("Left to vLLM")[2]


@pytest.mark.parametrize(
    ("name", "choice"), [("fp8", "back end"), ("gptq", "back end"), ("awq", "DISABLED_KERNELS")]
)
def test_a_users_choice_of_kernels_stands(name, choice, engine, products, monkeypatch, log):
    if choice == "back end":
        backends = {"fp8_block_w8a8": "deep_gemm", "mixed_precision": "machete"}
        monkeypatch.setattr(engine.kernel_config, "linear_backend_per_quant", backends)
    else:
        monkeypatch.setenv("VLLM_DISABLED_KERNELS", "MarlinLinearKernel")
    assert_right(name, *loaded(name), 3)
    assert not products
    assert choice in log("INFO")[-1].partition("Left to vLLM")[2]


@pytest.mark.parametrize("name", ["fp8-channel", "int8", "awq"])
def test_a_release_that_computes_otherwise_keeps_its_kernel(name, products, monkeypatch, log):
    same = envs.environment_variables["TILEWRIGHT_VLLM"]
    loaded(name)
    served = same()
    judging.tried.clear()
    function = "machete_mm" if name == "awq" else "cutlass_scaled_mm"
    theirs = getattr(_custom_ops, function)
    monkeypatch.setattr(_custom_ops, function, lambda *a, **k: 1.1 * theirs(*a, **k))
    layer, _ = loaded(name)
    products.clear()
    layer(inputs(20))
    (warning,) = log("WARNING")
    assert "differs from ours by" in warning
    assert not products
    assert same() != served, "vLLM would load the model that it compiled with our kernels"


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_without_our_cuda_back_end_it_stays_with_vllm(name, monkeypatch, log):
    monkeypatch.setattr(judging, "BACKEND", "cuda")
    assert_right(name, *loaded(name), 3)
    (warning,) = log("WARNING")
    assert "the cuda back end cannot serve this call" in warning


@pytest.mark.parametrize("name", ["fp8", "gptq"])
def test_undoing_leaves_later_models_to_vllm(name, products):
    before = loaded(name)
    integration.unregister()
    products.clear()
    assert_right(name, *before, 2)
    assert_right(name, *loaded(name), 3)
    assert products == [2]


def test_a_shard_that_ends_within_a_group_stays_with_vllm():
    """vLLM's GPTQ then keeps one row of scales, as if they were by channel."""
    loaded("gptq")
    tensors, _ = checkpoint("gptq")

    def fill(layer):
        for name in "qweight", "scales":
            own = getattr(layer, name).data
            own.copy_(tensors[name][: len(own)])

    layer = loaded_with("gptq", partial(linear.RowParallelLinear, 192, N, bias=False), fill)
    assert layer.quant_method.kernel.tilewright_part[1] == "K is no multiple of the group"


def test_the_layout_does_not_depend_on_the_values_of_zero_points():
    """Reloading and vLLM's compiled models rely on it."""
    tensors, _ = checkpoint("awq")
    tensors["qzeros"] = torch.full_like(tensors["qzeros"], 0x88888888 - 2**32)
    make = partial(linear.ColumnParallelLinear, K, N)
    eights = loaded_with("awq", make, partial(load, tensors=tensors))
    assert eights.qweight.shape == loaded("awq")[0].qweight.shape
