"""vLLM's batch-invariant mode on a Hopper GPU, with our GEMM and our kernels between its GEMMs."""

import re
from contextlib import closing
from importlib.util import find_spec

import pytest
import torch

from tests import harness
from tests.integrations.vllm import small_engine
from tools.serve_bench import workload
from tools.serve_bench.engine import Engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

SIZES = small_engine.SIZES | {"attention_bias": True}
OPTIONS = small_engine.OPTIONS | {
    "cudagraph_capture_sizes": [1, 8, 32],
    "enable_prefix_caching": False,
}
MIXED = ["fp8-block", "fp8-channel", "fp8-static", "int8", "int4", "int4-zeros"]


@pytest.mark.parametrize(("n", "k"), [(6144, 4096), (4096, 14336), (128, 2048)])
@pytest.mark.parametrize("kind", ["bf16", "fp16", "fp8 by channel", "fp8 in blocks"])
def test_a_product_keeps_a_rows_bits_at_any_count(kind, n, k, device):
    """With 16-bit results and no activation, for which `gemm` has kernels of its own."""
    from tilewright.integrations.vllm._linear import product

    torch.manual_seed(0)
    dtype = torch.float16 if kind == "fp16" else torch.bfloat16
    x, weight, bias = (torch.randn(s, device=device).to(dtype) for s in [(8192, k), (n, k), (n,)])
    codes, b = x.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn).T
    shapes = (8192, 1), (1, n), (k // 128, n // 128)
    by_row, by_column, by_block = (torch.rand(shape, device=device) for shape in shapes)

    def multiply(m):
        if kind == "fp8 by channel":
            return product.by_channel(codes[-m:], b, by_row[-m:], by_column, bias, dtype)
        if kind == "fp8 in blocks":
            return product.by_block(x[-m:], b, by_block, False, True)
        return product.unquantised(x[-m:], weight.T, bias)

    with harness.batch_invariant():
        whole = multiply(8192)
        for m in 1, 2, 16, 17, 32, 65, 128, 200, 449, 1000, 2049, 4096:
            harness.assert_same_bits(multiply(m), whole[-m:])


@pytest.mark.parametrize(
    ("formats", "is_compiled"),
    [([], False), ([], True), (["gptq"], True), (["awq"], True), (MIXED, True)],
    ids=["bf16", "bf16 compiled", "gptq", "awq", "mixed"],
)
def test_an_engine_keeps_each_requests_bits(formats, is_compiled, device, tmp_path, monkeypatch):
    from tools.serve_bench.model import PRESETS, RandomModel  # needs vLLM's transformers

    monkeypatch.setenv("VLLM_DEEP_GEMM_WARMUP", "skip")
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", str(int(not is_compiled)))
    layers = max(2, len(formats))
    config = PRESETS["llama3-8b"].config | SIZES | {"num_hidden_layers": layers}
    requests, _ = workload.Workload(0).checks()
    with closing(Engine(tmp_path / "engine", plugin=True, invariant=True)) as engine:
        reference = RandomModel(config, 0, 8, device)
        reference.save(tmp_path / "model", formats)
        reference.offload()
        dtype = "float16" if formats == ["awq"] else "auto"  # vLLM dequantises AWQ to no other
        engine.start(tmp_path / "model", OPTIONS | {"dtype": dtype}).result()
        together = engine.answer(requests)
        assert together == [engine.answer([request])[0] for request in requests]
        kernels = engine.kernels(workload.Workload(0).decode(2))

    assert reference.errors(requests, together).mean() < (0.2 if formats else 0.05)
    assert any("tilewright::gemm" in name for name in kernels)
    log = (tmp_path / "engine" / "log").read_text()
    served = re.search(r"runs (.*)\. Left to vLLM", log)[1]
    assert "the LM head" in served and "tilewright leaves" not in log
    if not is_compiled:
        assert_ours_run_between_the_gemms(kernels, served, layers)
    if "int4" not in formats or "it chose Humming" not in log:
        assert sum(map(int, re.findall(r"products in (\d+)", served))) == 4 * layers


def assert_ours_run_between_the_gemms(kernels, served, layers):
    from vllm import ModelRegistry

    assert f"the RMS norm in {2 * layers + 1} layers and the gated activation in" in served
    ours, theirs = ["rms_norm<", "activate<"], ["rms_norm_kernel", "act_and_mul_kernel"]
    if ModelRegistry.models["LlamaForCausalLM"].module_name.endswith(".llama"):  # not in 0.36
        assert f"RoPE + the cache write in {layers} layers" in served
        ours += ["qknorm_rope_kernel"]
        theirs += ["rotary_embedding_kernel", "reshape_and_cache"]
    for word in ours:
        assert any("tilewright::" in name and word in name for name in kernels), word
    assert not [name for name in kernels if any(word in name for word in theirs)]
