"""vLLM's real unquantised layers and LM heads in batch-invariant mode, against fp64."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.integrations.vllm.wheel import lora_layers
from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.model_loader import reload

from kernels.workload import relative_error
from tilewright.integrations.vllm._linear import judging, product

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "engine", "as_on_a_gpu")

K, N = 72, 128
TOLERANCE = 1e-3


@pytest.fixture
def as_on_a_gpu(load_plugins, monkeypatch):
    """vLLM's layers call its own Triton kernel, and leave their weights as they are."""
    platform = SimpleNamespace(is_cuda_alike=lambda: True, is_cuda=lambda: True)
    vars(platform).update(dict.fromkeys(["is_cpu", "is_xpu", "is_rocm"], lambda: False))
    platform.use_sync_weight_loader = lambda: False
    for module in linear, vocab_parallel_embedding:
        monkeypatch.setattr(module, "current_platform", platform)
    monkeypatch.setattr(batch_invariant, "num_compute_units", lambda *_: 2)
    monkeypatch.setattr(judging, "BACKEND", "torch")
    load_plugins(TILEWRIGHT_VLLM="1", VLLM_BATCH_INVARIANT="1")


@pytest.fixture
def products(monkeypatch):
    """The activations of each call that reaches our GEMM."""
    seen, gemm = [], product.gemm
    monkeypatch.setattr(product, "gemm", lambda a, *b, **k: seen.append(a) or gemm(a, *b, **k))
    return seen


def filled(kind, *sizes, **options):
    layer = kind(*sizes, **{"params_dtype": DTYPE} | options)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    return layer


def plain(k=K, n=N, **options):
    return filled(linear.ColumnParallelLinear, k, n, **options)


def exact(layer, x):
    bias = getattr(layer, "bias", None)
    return x.double() @ layer.weight.double().T + (0 if bias is None else bias)


def served_and_left(log):
    return log("INFO")[-1].split("Left to vLLM")


@pytest.mark.parametrize("seed", range(8))
def test_any_layer_and_batch(seed, products, log):
    rng = random.Random(seed)
    kinds = [linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.RowParallelLinear]
    k, n = 8 * rng.randint(1, 20), rng.choice([1, 24, 131])
    load_model(layer := filled(rng.choice(kinds), k, n, bias=seed % 2 == 0))
    products.clear()
    for rows in (1,), (2, 5), (700,):
        x = torch.randn(*rows, k).to(DTYPE)
        assert relative_error(layer(x)[0], exact(layer, x)) < TOLERANCE
    assert layer(x[:0])[0].shape == (0, n)
    assert [len(a) for a in products] == [1, 10, 700, 0]
    assert "runs unquantised products in 1 layer. " in served_and_left(log)[0]


@pytest.mark.parametrize("rows", [1, 3])
def test_views_reach_tensor_cores_whatever_the_batch(rows, products):
    load_model(layer := plain())
    odd, even = (torch.randn(rows, K + more).to(DTYPE) for more in (3, 8))
    turned = torch.randn(K, rows).to(DTYPE).T
    for x in odd[:, :K], even[:, 4:-4], turned, even[:1, :K].expand(rows, K), even[:, 8:]:
        assert relative_error(layer(x)[0], exact(layer, x)) < TOLERANCE
        a = products[-1]
        assert (a.data_ptr() % 16, a.stride(0) in (K, K + 8), a.stride(1)) == (0, True, 1)
    assert a.data_ptr() == x.data_ptr(), "a view that suits them was copied"


@pytest.mark.parametrize("tied", [False, True])
def test_the_head(tied, products, log):
    embedding, logits = filled(VocabParallelEmbedding, N, K), LogitsProcessor(N)
    head = embedding if tied else filled(ParallelLMHead, N, K, bias=True)
    load_model(embedding, head, logits)
    products.clear()
    x = torch.randn(3, K).to(DTYPE)
    got = logits(head, x, getattr(head, "bias", None))
    assert relative_error(got, exact(head, x)) < TOLERANCE
    assert len(products) == 1
    assert "runs the LM head in 1 layer. " in served_and_left(log)[0]


def test_a_head_with_fp32_logits_stays_with_vllm(engine, monkeypatch, log):
    monkeypatch.setattr(engine.model_config, "head_dtype", torch.float32)
    load_model(filled(ParallelLMHead, N, K), LogitsProcessor(N))
    assert "the LM head in 1 layer (its logits are torch.float32)" in served_and_left(log)[1]


def test_one_trace_serves_any_number_of_rows(products):
    load_model(layer := plain())
    products.clear()
    torch.compiler.reset()
    no_guards = {"guard_filter_fn": torch.compiler.skip_all_guards_unsafe}
    compiled = torch.compile(layer, fullgraph=True, options=no_guards)
    for step, rows in enumerate([20, 1, 600]):
        x = torch.randn(rows, K).to(DTYPE)
        if step == 0:
            torch._dynamo.mark_dynamic(x, 0)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert relative_error(compiled(x)[0], exact(layer, x)) < TOLERANCE
    assert [len(a) for a in products] == [20, 1, 600]


def test_reloaded_weights_are_read_where_the_old_ones_were(products):
    layer, new, x = plain(), plain(), torch.randn(5, K).to(DTYPE)
    reload.record_metadata_for_reloading(layer)
    load_model(layer)
    address = layer.weight.data_ptr()
    reload.initialize_layerwise_reload(layer)
    for name, tensor in new.named_parameters():
        getattr(layer, name).weight_loader(getattr(layer, name), tensor.data)
    reload.finalize_layerwise_reload(layer, SimpleNamespace(dtype=DTYPE))
    products.clear()
    assert relative_error(layer(x)[0], exact(new, x)) < TOLERANCE
    assert (len(products), layer.weight.data_ptr()) == (1, address)


@pytest.mark.parametrize("kind", ["qkv", "row"])
def test_the_base_of_a_layer_with_lora(kind, engine, products, monkeypatch, log):
    lora_layers.stand_in(monkeypatch.setattr)
    with lora_layers.configured() as (config, wrapper):
        get_current_vllm_config().model_config = engine.model_config
        case = lora_layers.Dense(kind, config, wrapper)
        load_model(case.layer)
        products.clear()
        lora_layers.assert_right(case, wrapper)
    assert products
    assert "runs LoRA in 1 layer and unquantised products in 1 layer. " in served_and_left(log)[0]


def offloaded():
    (layer := plain()).weight._vllm_is_uva_offloaded = True
    return layer


def own_product():
    class Doubling(linear.UnquantizedLinearMethod):
        def apply(self, layer, x, bias=None):
            return 2 * super().apply(layer, x, bias)

    (layer := plain()).quant_method = Doubling()
    return layer


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: plain(k=20), "rows do not lie on 16 bytes"),
        (lambda: plain(params_dtype=torch.float32), "the weights are torch.float32"),
        (offloaded, "the weights are offloaded"),
        (own_product, "its Doubling has a product of its own"),
    ],
)
def test_what_we_do_not_serve_stays_with_vllm(make, why, products, log):
    load_model(layer := make())
    layer(torch.ones(2, layer.input_size, dtype=layer.weight.dtype))
    assert not products
    assert why in served_and_left(log)[1]


@pytest.mark.parametrize("fault", ["differs from ours by", "the cuda back end cannot serve"])
def test_a_failed_trial_leaves_the_layers_and_changes_the_cache(fault, products, monkeypatch, log):
    load_model(plain())
    served = envs.compile_factors()
    judging.tried.clear()
    if "cuda" in fault:
        monkeypatch.setattr(judging, "BACKEND", "cuda")
    else:
        monkeypatch.setattr(linear, "linear_batch_invariant", lambda x, w, bias: x @ w.T - bias)
    load_model(layer := plain())
    products.clear()
    layer(torch.ones(2, K, dtype=DTYPE))
    (warning,) = log("WARNING")
    assert fault in warning and fault in served_and_left(log)[1]
    assert not products
    assert envs.compile_factors() != served


def test_outside_the_mode_nothing_is_taken_over(monkeypatch, log):
    load_model(plain())
    key = envs.compile_factors()["TILEWRIGHT_VLLM"]
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    load_model(layer := plain())
    assert "apply" not in vars(layer.quant_method)
    assert "unquantised" not in log("INFO")[-1]
    assert envs.compile_factors()["TILEWRIGHT_VLLM"] != key
