"""Whole vLLM engines on a CPU, with the plug-in on. transformers scores each token they return.

The requests pass through chunked prefills, the prefix cache, and more adapters than slots.
"""

import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec

import pytest
import torch

from tests.integrations.vllm import stand_ins
from tests.integrations.vllm.wheel.support import QWEN

# isort: split
from tools.serve_bench import model, workload
from tools.serve_bench.engine import Engine
from tools.soak import main as soak
from tools.soak.traffic import Load

pytest_plugins = ["tests.integrations.vllm.wheel.support"]

ADAPTERS = 5
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 1024}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
TINY |= {"initializer_range": 0.15}  # logits as widely spread as those of the full sizes
LLAMA = model.PRESETS["llama3-8b"].config | TINY
QWEN_3_5 = model.PRESETS["qwen3.5-4b"].config | TINY | QWEN
QWEN_3_5 |= {"linear_num_key_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
GEMMA = LLAMA | {"model_type": "gemma4_text", "layer_types": ["full_attention"] * 2}
GEMMA |= {"num_kv_shared_layers": 1, "hidden_size_per_layer_input": 0, "global_head_dim": 32}
EXPERTS = model.PRESETS["qwen3-30b-a3b"].config | TINY
EXPERTS |= {"num_experts": 4, "num_experts_per_tok": 3, "moe_intermediate_size": 32}

EAGER = {"custom_ops": ["none"], "mode": 0}
COMPILED = EAGER | {"mode": 3, "compile_sizes": []}
OPTIONS = {
    "skip_tokenizer_init": True,
    "dtype": "float16",
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.02,
    "max_model_len": 2048,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 16,
    "enable_lora": True,
    "max_loras": 3,
    "max_cpu_loras": ADAPTERS,
    "compilation_config": EAGER,
}
VARIANTS = {
    "speculative_decoding": {
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}
    },
    "two_ranks": {"tensor_parallel_size": 2},
    "two_ranks_fully_sharded": {"tensor_parallel_size": 2, "fully_sharded_loras": True},
}

# In log-probability. fp16 costs about 0.01, and a lost checkpoint 0.25.
MAX_ERROR = 0.1
LORA = r"LoRA in \d+ layers?( and LoRA with its GEMM in \d+ layers)?"
LORA_SERVED = r"(LoRA in \d+ layers? and )?LoRA with its GEMM in \d+ layers\. Left"
BOTH_SERVED = LORA + r" and the gated delta net in 1 layer\. Left"
START_SECONDS = 900


@pytest.fixture(autouse=True)
def environment(installed, tmp_path, monkeypatch):
    """For the processes that a test starts."""
    declaration = tmp_path / "site" / "stand_ins-0.dist-info"
    declaration.mkdir(parents=True)
    (declaration / "METADATA").write_text("Name: stand_ins\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(stand_ins.ENTRY_POINT)
    monkeypatch.syspath_prepend(declaration.parent)
    monkeypatch.setenv("PYTHONPATH", ":".join([*sys.path, str(installed)]))
    monkeypatch.setenv("VLLM_PLUGINS", "stand_ins,tilewright")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache" / "inductor"))
    monkeypatch.setenv("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")


def saved_model(config, folder, adapters=ADAPTERS, formats=()):
    reference = model.RandomModel(config, adapters, 8, torch.device("cpu"))
    reference.save(folder, formats)
    reference.offload()
    return reference


def assert_right(answer, reference, adapters=ADAPTERS):
    batches = workload.Workload(adapters).checks()
    answers = [one for batch in batches for one in answer(batch)]
    errors = reference.errors([request for batch in batches for request in batch], answers)
    assert errors.max() < MAX_ERROR


def summary(log):
    assert "tilewright leaves" not in log
    (line,) = set(re.findall(r"tilewright \S+ runs (.*)", log))  # each rank has one
    return line


def run_engine(folder, weights, reference, options, invariant=False):
    """`vllm.LLM`. Returns its log."""
    with closing(Engine(folder, plugin=True, invariant=invariant)) as engine:
        engine.start(weights, OPTIONS | options).result()
        assert_right(engine.answer, reference, ADAPTERS * options.get("enable_lora", True))
    return (folder / "log").read_text()


@pytest.mark.parametrize(
    ("config", "served"), [(LLAMA, LORA_SERVED), (QWEN_3_5, BOTH_SERVED)], ids=["llama", "qwen"]
)
def test_a_compiled_model_and_then_its_cache(config, served, tmp_path):
    """Either vLLM loads its saved model, or Inductor's cache spares every build (Llama, 0.36)."""
    reference, built = saved_model(config, tmp_path / "model"), set()
    for start in ("first", "second"):
        options = {"compilation_config": COMPILED}
        log = run_engine(tmp_path / start, tmp_path / "model", reference, options)
        assert re.match(served, summary(log))
        before, built = built, set((tmp_path / "cache").rglob("*.so"))
        cached = "Directly load AOT compilation" in log or built == before
        assert cached == (start == "second")


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_flags(variant, tmp_path):
    reference = saved_model(QWEN_3_5, tmp_path / "model")
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, VARIANTS[variant])
    assert re.match(BOTH_SERVED, summary(log))


@pytest.mark.parametrize("invariant", [False, True], ids=["default", "batch_invariant"])
def test_adapters_on_quantised_layers_over_two_ranks(invariant, tmp_path):
    """Each layer has another format. Rounding the activations costs about 0.1, and a fault 3."""
    formats = ["fp8-block", "fp8-channel", "int8", "int4-zeros"]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    config = LLAMA | sizes | {"num_hidden_layers": len(formats), "initializer_range": 0.04}
    reference = saved_model(config, tmp_path / "model", formats=formats)
    requests = [workload.Request(torch.randint(1000, [n]).tolist(), 4, n % 3) for n in (1, 9, 600)]
    with closing(Engine(tmp_path / "engine", plugin=True, invariant=invariant)) as engine:
        engine.start(tmp_path / "model", OPTIONS | VARIANTS["two_ranks"]).result()
        assert reference.errors(requests, engine.answer(requests)).max() < 0.3
    served = summary((tmp_path / "engine" / "log").read_text()).partition("Left")[0]
    assert len(re.findall(r"products[^.]*? in 4 layers", served)) == len(formats)


def test_adapters_on_experts(tmp_path):
    reference = saved_model(EXPERTS, tmp_path / "model")
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, {})
    left = r"Left to vLLM: QK-norm.*; the experts in 2 layers \(they have LoRA\); all else"
    assert re.search(f"LoRA on experts in 2 layers .*{left}", summary(log))


def test_experts_dealt_out_to_two_ranks(tmp_path):
    reference = saved_model(EXPERTS, tmp_path / "model", adapters=0)
    options = {"enable_lora": False, "enable_expert_parallel": True} | VARIANTS["two_ranks"]
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, options)
    assert summary(log).startswith("the experts in 2 layers. Left to vLLM: QK-norm + RoPE in 2")


@pytest.mark.parametrize("cached", [True, False], ids=["prefix cache", "none"])
def test_a_prompt_of_one_token_joins_a_batch_with_drafts(cached, tmp_path):
    """It waits for the second request's place. vLLM alone would pad it with false drafts."""
    reference = saved_model(QWEN_3_5, tmp_path / "model")
    options = VARIANTS["speculative_decoding"] | {
        "max_num_seqs": 2,
        "enable_prefix_caching": cached,
    }
    sizes = [(9, 12), (5, 2), (1, 5)]
    requests = [workload.Request(torch.randint(1000, [n]).tolist(), new, 0) for n, new in sizes]
    with closing(Engine(tmp_path / "engine", plugin=True)) as engine:
        engine.start(tmp_path / "model", OPTIONS | options).result()
        assert reference.errors(requests, engine.answer(requests)).max() < MAX_ERROR
    assert re.match(BOTH_SERVED, summary((tmp_path / "engine" / "log").read_text()))


def test_the_first_model_runner(tmp_path, monkeypatch):
    if find_spec("vllm.v1.worker.gpu_model_runner") is None:
        pytest.skip("this release has only the second")
    monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "0")
    reference = saved_model(QWEN_3_5, tmp_path / "model")
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, {})
    assert re.match(BOTH_SERVED, summary(log))


@pytest.mark.parametrize("cached", [True, False], ids=["prefix cache", "none"])
def test_batch_invariant_mode(cached, tmp_path):
    """Our builder raises at a cut that is not aligned. 129 tokens leave a piece of one."""
    reference = saved_model(QWEN_3_5, tmp_path / "model")
    options = {"max_num_batched_tokens": 300, "enable_prefix_caching": cached}
    prompts = [torch.randint(1000, [n]).tolist() for n in (37, 129, 1, 250, 513, 700)]
    requests = [workload.Request(prompt, 4, 0) for prompt in prompts]
    with closing(Engine(tmp_path / "engine", plugin=True, invariant=True)) as engine:
        engine.start(tmp_path / "model", OPTIONS | options).result()
        together = engine.answer(requests)
        alone = [engine.answer([request])[0] for request in requests]
    assert together == alone
    assert reference.errors(requests, together).max() < MAX_ERROR
    served = r"LoRA in \d+ layers and the LM head in 1 layer and the gated delta net in 1 layer"
    served += r" and unquantised products in \d+ layers\. Left"
    assert re.match(served, summary((tmp_path / "engine" / "log").read_text()))


def test_batch_invariant_mode_with_adapters_and_no_compiler(tmp_path):
    reference = saved_model(LLAMA, tmp_path / "model")
    options = {"compilation_config": EAGER | {"custom_ops": ["none", "+rms_norm", "+silu_and_mul"]}}
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, options, invariant=True)
    served = summary(log).partition("Left")[0]
    assert "the RMS norm in 5 layers and the gated activation in" in served


def test_batch_invariant_mode_compiled_on_two_ranks(tmp_path):
    reference = saved_model(LLAMA | {"attention_bias": True}, tmp_path / "model")
    options = VARIANTS["two_ranks"] | {"compilation_config": COMPILED}
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, options, invariant=True)
    assert "LM head in 1 layer and unquantised products in 8 layers. Left" in summary(log)
    graphs = [file.read_text() for file in (tmp_path / "cache").rglob("computation_graph.py")]
    assert graphs and all("tilewright_vllm._unquantised" in graph for graph in graphs)


def test_a_short_soak(tmp_path, monkeypatch):
    """With the engine's core in a process of its own, as users have it."""
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    monkeypatch.setitem(model.PRESETS, "llama3-8b", model.Preset(LLAMA, 0, 2, 1))
    flags = ["--minutes=1", f"--adapters={ADAPTERS}", "--batch-invariant", f"--out={tmp_path}"]
    arguments = soak.parse(["llama3-8b", *flags])
    arguments.option = (OPTIONS | {"max_loras": 2, "max_cpu_loras": 4}).items()
    said = soak.run(arguments, torch.device("cpu"), Load(40, 700, 16))
    print(said)
    for words in "unquantised products", "cancelled", "adapters removed", "kept its bits":
        assert words in said


def test_layers_that_see_only_the_sampled_tokens(tmp_path):
    """vLLM 0.36 gives them every token of a step with adapters, so only 0.33 can fail this."""
    reference, options = saved_model(GEMMA, tmp_path / "model"), {"kv_sharing_fast_prefill": True}
    log = run_engine(tmp_path / "engine", tmp_path / "model", reference, options)
    assert re.match(LORA_SERVED, summary(log))


class Server:
    """`vllm serve` on the loopback address."""

    def __init__(self, weights, log):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url = f"http://127.0.0.1:{port}"
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", weights]
        command += ["--host=127.0.0.1", f"--port={port}", "--served-model-name=0"]
        for name, value in OPTIONS.items():
            flag, text = f"--{name}".replace("_", "-"), json.dumps(value).strip('"')
            command.append(flag if value is True else f"{flag}={text}")
        modules = (f"{n}={workload.adapter_folder(weights, n)}" for n in range(1, ADAPTERS + 1))
        self._process = subprocess.Popen([*command, "--lora-modules", *modules], stdout=log)

    def wait_until_healthy(self):
        for _ in range(START_SECONDS):
            assert self._process.poll() is None, "vllm serve has exited"
            with suppress(OSError), self._opener.open(f"{self._url}/health"):
                return
            time.sleep(1)
        pytest.fail("vllm serve did not start")

    def answer(self, requests):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(self._complete, requests))

    def _complete(self, request):
        body = {"model": str(request.adapter), "prompt": request.prompt, "temperature": 0}
        body |= {"max_tokens": request.new_tokens, "ignore_eos": True, "logprobs": 0}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        post = urllib.request.Request(f"{self._url}/v1/completions", json.dumps(body).encode())
        post.add_header("Content-Type", "application/json")
        with self._opener.open(post) as reply:
            (choice,) = json.load(reply)["choices"]
        return workload.Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def close(self):
        self._process.terminate()
        self._process.wait()


def test_vllm_serve(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_VLLM", "1")
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    reference = saved_model(QWEN_3_5, tmp_path / "model")
    with (tmp_path / "log").open("w") as log, closing(Server(tmp_path / "model", log)) as server:
        server.wait_until_healthy()
        assert_right(server.answer, reference)
    assert re.match(BOTH_SERVED, summary((tmp_path / "log").read_text()))
