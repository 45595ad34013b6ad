"""Whole SGLang engines on a CPU, driven as the serving benchmark drives them, against fp32."""

import re
import sys
from contextlib import closing

import pytest
import torch

from tests.integrations.sglang.wheel import on_cpu, support  # noqa: F401
from tools.serve_bench import model, workload
from tools.serve_bench.engine import Engine, declare
from tools.serve_bench.sglang_driver import Sglang

ADAPTERS, RANK = 4, 8
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TINY |= {"initializer_range": 0.15}  # logits as widely spread as those of the full sizes
LLAMA = model.PRESETS["llama3-8b"].config | TINY
EXPERTS = model.PRESETS["qwen3-30b-a3b"].config | TINY | {"num_hidden_layers": 1}
EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
OPTIONS = {
    "device": "cpu",
    "dtype": "float16",
    "attention_backend": "torch_native",
    "chunked_prefill_size": 128,
    "max_device_loras": 3,
    "max_lora_rank": 2 * RANK,
    "log_level": "error",  # as `sglang.Engine` has it
}
MAX_ERROR = 0.1  # in log-probability. fp16 costs about 0.01, and a wrong adapter over 1


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    """For the processes that a test starts."""
    declare(tmp_path / "site", "on_cpu", on_cpu.ENTRY_POINT)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", "0|0")  # or else a rank needs a NUMA node
    monkeypatch.setattr(workload, "_CHECKED_PROMPTS", (1, 2, 3, 17, 40, 65, 200))


@pytest.mark.parametrize(
    ("config", "options", "served"),
    [
        (LLAMA, {}, "LoRA with its GEMM in 8 layers"),
        (LLAMA, {"tp_size": 2}, "LoRA with its GEMM in 8 layers"),
        (EXPERTS, {}, "LoRA on experts in 1 layer and LoRA with its GEMM in 2 layers"),
    ],
    ids=["llama", "two_ranks", "experts"],
)
def test_more_adapters_than_slots_in_chunks_and_from_the_cache(config, options, served, tmp_path):
    weights = tmp_path / "model"
    reference = model.RandomModel(config, ADAPTERS, RANK, torch.device("cpu"))
    reference.save(weights)
    reference.offload()
    batches = workload.Workload(ADAPTERS).checks()
    with closing(Engine(tmp_path / "engine", plugin=True, driver=Sglang)) as engine:
        options = Sglang.options(weights, 1, ADAPTERS, RANK) | OPTIONS | options
        engine.start(weights, options).result()
        answers = [answer for batch in batches for answer in engine.answer(batch)]
        assert engine.seconds(batches[0][:1]) > 0
        assert engine.kernels(batches[0][:1]) == set()  # the trace is read, and has no GPU

    errors = reference.errors([request for batch in batches for request in batch], answers)
    assert errors.max() < MAX_ERROR
    log = (tmp_path / "engine" / "log").read_text()
    assert "tilewright leaves LoRA" not in log
    assert set(re.findall(r"tilewright \S+ runs (.*)\. Left", log)) == {served}
