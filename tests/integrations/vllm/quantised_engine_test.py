"""Whole vLLM engines on a Hopper GPU, on quantised checkpoints, with the plug-in off and on."""

import re
from contextlib import ExitStack, closing
from importlib.util import find_spec

import pytest

from tests.integrations.vllm.small_engine import OPTIONS, SIZES
from tools.serve_bench import workload
from tools.serve_bench.engine import Engine

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

MIXED = ["fp8-channel", "fp8-static", "int8", "int4", "int4-zeros", "int4-channel"]


@pytest.mark.parametrize("formats", [["fp8"], ["gptq"], ["awq"], MIXED], ids="+".join)
def test_it_is_as_near_to_fp32_as_vllm_alone(formats, device, tmp_path, monkeypatch):
    from tools.serve_bench.model import PRESETS, RandomModel  # needs vLLM's transformers

    monkeypatch.setenv("VLLM_DEEP_GEMM_WARMUP", "skip")
    layers = max(2, len(formats))
    config = PRESETS["qwen3-8b"].config | SIZES | {"num_hidden_layers": layers}
    requests, _ = workload.Workload(0).checks()
    with ExitStack() as stack:
        off, on = (
            stack.enter_context(closing(Engine(tmp_path / side, plugin=side == "on")))
            for side in ("off", "on")
        )
        reference = RandomModel(config, 0, 8, device)
        reference.save(tmp_path / "model", formats)
        reference.offload()
        for start in [engine.start(tmp_path / "model", OPTIONS) for engine in (off, on)]:
            start.result()
        theirs, ours = (reference.errors(requests, one.answer(requests)) for one in (off, on))
        kernels = on.kernels(workload.Workload(0).decode(2))

    assert ours.mean() < 1.3 * theirs.mean() < 0.2
    assert ours.max() < 2 * theirs.max()
    assert any("tilewright::gemm" in name for name in kernels)
    assert any("tilewright::qknorm_rope" in name for name in kernels)
    served = re.search(r"runs (.*)\. Left to vLLM: all else", (tmp_path / "on" / "log").read_text())
    assert sum(map(int, re.findall(r"products in (\d+)", served[1]))) == 4 * layers
