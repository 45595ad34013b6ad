"""Whole SGLang engines on a CPU with our delta net and our QK-norm + RoPE, against fp32."""

import re
from contextlib import closing

import pytest
import torch

from tests.integrations.sglang.wheel import layers_on_cpu
from tests.integrations.sglang.wheel.engine_test import EXPERTS, TINY, environment  # noqa: F401
from tools.serve_bench import model, workload
from tools.serve_bench.engine import Engine
from tools.serve_bench.sglang_driver import Sglang

HYBRID = model.PRESETS["qwen3.5-4b"].config | TINY | {"num_hidden_layers": 2}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "full_attention_interval": 2}
HYBRID |= {"head_dim": 256}
OPTIONS = {"device": "cpu", "attention_backend": "torch_native", "chunked_prefill_size": 128}
MAX_ERROR = 0.1  # in log-probability. bf16 costs about 0.04


@pytest.mark.parametrize(
    ("config", "served"),
    [
        (HYBRID, "the delta net's decode in 1 layer and the delta net's prefill in 1 layer"),
        (EXPERTS, "QK-norm + RoPE in 1 layer"),
    ],
    ids=["qwen3.5", "qwen3-moe"],
)
def test_in_chunks_and_from_the_radix_cache(config, served, tmp_path):
    declaration = tmp_path / "site" / "layers_on_cpu-0.dist-info"
    declaration.mkdir()
    (declaration / "METADATA").write_text("Name: layers_on_cpu\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(layers_on_cpu.ENTRY_POINT)
    weights, reference = tmp_path / "model", model.RandomModel(config, 0, 0, torch.device("cpu"))
    reference.save(weights)
    reference.offload()
    batches = workload.Workload(0).checks()
    with closing(Engine(tmp_path / "engine", plugin=True, driver=Sglang)) as engine:
        engine.start(weights, Sglang.options(weights, 1, 0, 0) | OPTIONS).result()
        answers = [answer for batch in batches for answer in engine.answer(batch)]

    errors = reference.errors([request for batch in batches for request in batch], answers)
    assert errors.max() < MAX_ERROR
    log = (tmp_path / "engine" / "log").read_text()
    assert "tilewright leaves" not in log
    assert served in re.search(r"tilewright \S+ runs (.*)\. Left", log)[1]
    assert max(map(int, re.findall(r"#cached-token: (\d+)", log))) >= 192
