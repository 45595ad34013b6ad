"""Whole SGLang engines with adapters on a Hopper GPU, with the plug-in off and on."""

import re
from contextlib import ExitStack, closing
from importlib.util import find_spec

import pytest

from tools.serve_bench import workload
from tools.serve_bench.engine import Engine
from tools.serve_bench.sglang_driver import Sglang

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")]

ADAPTERS, RANK = 5, 16
SIZES = {"num_hidden_layers": 2, "hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 4096}
SIZES |= {"num_attention_heads": 8, "num_key_value_heads": 2}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
# The longest prompts are too long for a graph, and some adapters wait for a slot.
OPTIONS = {"cuda_graph_max_bs_prefill": 1024, "max_device_loras": 4, "max_lora_rank": 2 * RANK}


@pytest.mark.parametrize(
    ("preset", "sizes", "served"),
    [
        ("llama3-8b", {}, ["LoRA with its GEMM in 8 layers"]),
        ("qwen3-30b-a3b", EXPERTS, ["LoRA on experts in 2 layers", "its GEMM in 4 layers"]),
    ],
    ids=["dense", "experts"],
)
def test_it_is_as_near_to_fp32_as_sglang_alone(preset, sizes, served, device, tmp_path):
    from tools.serve_bench.model import PRESETS, RandomModel  # needs SGLang's transformers

    weights, load = tmp_path / "model", workload.Workload(ADAPTERS)
    requests, _ = load.checks()
    with ExitStack() as stack:
        off, on = (
            stack.enter_context(closing(Engine(tmp_path / s, plugin=s == "on", driver=Sglang)))
            for s in ("off", "on")
        )
        reference = RandomModel(PRESETS[preset].config | SIZES | sizes, ADAPTERS, RANK, device)
        reference.save(weights)
        reference.offload()
        options = Sglang.options(weights, 1, ADAPTERS, RANK) | OPTIONS
        for start in [engine.start(weights, options) for engine in (off, on)]:
            start.result()
        theirs, ours = (reference.errors(requests, one.answer(requests)) for one in (off, on))
        kernels = on.kernels(load.decode(2))

    assert ours.mean() < 1.3 * theirs.mean() < 0.2
    assert ours.max() < 2 * theirs.max()
    assert any("tilewright" in name for name in kernels)
    assert not any("chunked_lora" in name or "fused_moe_lora" in name for name in kernels)
    summary = re.search(r"runs (.*)\. Left to SGLang", (tmp_path / "on" / "log").read_text())[1]
    assert all(part in summary for part in served)
