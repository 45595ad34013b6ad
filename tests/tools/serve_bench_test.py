"""The serving benchmark, with PEFT standing in for the engine."""

import argparse
import json
from concurrent.futures import Future
from contextlib import nullcontext

import peft
import pytest
import torch
import transformers

from kernels.workload import relative_error
from tilewright import Int4Weights
from tools.serve_bench import formats, main, measure, model, workload
from tools.serve_bench.measure import Wrong
from tools.serve_bench.workload import Answer, adapter_folder

TINY = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_attention_heads": 4}
TINY |= {"num_key_value_heads": 2, "vocab_size": workload.MIN_VOCABULARY}
TINY |= {"initializer_range": 0.15}  # logits as widely spread as those of the full sizes
TINY_DELTA_NET = {f"linear_{side}_head_dim": 8 for side in ("key", "value")}


class PeftEngine:
    """Answers from the files that engines load. Its clock gives each token a millisecond."""

    fault = None

    def __init__(self, folder, *, plugin, driver, invariant):
        self.plugin, self.invariant, self.timed = plugin, invariant, 0

    def start(self, folder, options):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.adapters = options.get("max_loras") or len(options.get("lora_paths", ()))
        for adapter in range(1, self.adapters + 1):
            path, name = adapter_folder(folder, adapter), str(adapter)
            if adapter == 1:
                self.model = peft.PeftModel.from_pretrained(self.model, path, name)
            else:
                self.model.load_adapter(path, name)
        started = Future()
        started.set_result(None)
        return started

    def answer(self, requests):
        return list(map(self._answer, requests))

    @torch.no_grad()
    def _answer(self, request):
        adapter = 1 if self.plugin and self.fault == "adapter" else request.adapter
        names = {"adapter_names": [str(adapter or "__base__")]} if self.adapters else {}
        answer = Answer([], [])
        for _ in range(2):
            text = torch.tensor([request.prompt + answer.tokens])
            logprobs = self.model(text, **names).logits[0, -1].log_softmax(-1)
            token = 7 if self.plugin and self.fault == "token" else int(logprobs.argmax())
            answer.tokens.append(token)
            answer.logprobs.append(float(logprobs[token]))
        return answer

    def seconds(self, requests):
        assert self.fault in (None, "kernels"), "a wrong engine was timed"
        tokens = sum(len(request.prompt) + request.new_tokens - 1 for request in requests)
        return tokens / (2000 if self.plugin else 1000)

    def kernels(self, requests):
        phases = ["prefill"] if self.fault == "kernels" else ["prefill", "decode"]
        return {f"{'tilewright' if self.plugin else 'vllm'}::{phase}" for phase in phases}

    def close(self):
        pass


@pytest.fixture
def run(monkeypatch, tmp_path, device):
    def run(
        name, adapters, layers=1, rounds=1, format=None, engine="vllm", invariant=False, **sizes
    ):
        preset = model.PRESETS[name]
        monkeypatch.setitem(
            model.PRESETS, name, preset._replace(config=preset.config | TINY | sizes)
        )
        given = {"layers": layers, "adapters": adapters, "rank": 8, "rounds": rounds, "option": []}
        given["batch_invariant"] = invariant
        return main.run(
            argparse.Namespace(model=name, engine=engine, format=format, out=tmp_path, **given),
            device,
        )

    monkeypatch.setattr(main, "Engine", PeftEngine)
    monkeypatch.setattr(workload, "_CHECKED_PROMPTS", (1, 5, 20, 70))
    return run


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_right_engines_are_timed_beside_the_floor(run, engine):
    rows = run("llama3-8b", adapters=2, engine=engine)
    assert list(rows) == [main.FLOOR, main.OFF, main.ON]
    assert all(row.max_error < 1e-3 for row in rows.values())
    assert rows[main.OFF][:2] == pytest.approx((1000, 1000))
    assert "| on / off | 2.00x | 2.00x |" in main.table(rows)


def test_with_no_adapters_there_is_no_floor_and_rounds_that_disagree_show(run, monkeypatch):
    steps = [(9, 9), (4, 4), (5, 4), (4, 4), (3, 4)]  # of each engine; the first round is a warm-up
    times = iter([(1.0, step) for turn in steps for step in turn])
    monkeypatch.setattr(measure, "_time", lambda _: next(times))
    rows = run("qwen3.5-4b", adapters=None, layers=4, rounds=4, **TINY_DELTA_NET)
    assert list(rows) == [main.OFF, main.ON]
    assert rows[main.ON].max_error < 1e-2
    assert [row.spread for row in rows.values()] == [0.5, 0]
    assert "| 50% |" in main.table(rows)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("adapter", "plug-in on: log-probabilities are off"),
        ("token", "plug-in on: log-probabilities are off"),
        ("kernels", "plug-in on: none of tilewright's CUDA kernels ran in its decode"),
    ],
)
def test_a_wrong_engine_gets_no_figure(run, monkeypatch, fault, message):
    monkeypatch.setattr(PeftEngine, "fault", fault)
    with pytest.raises(Wrong, match=message):
        run("llama3-8b", adapters=2)


def test_batch_invariant_mode_is_timed_beside_the_default_mode(run, monkeypatch):
    def step(contender):
        return 1.0, {(0, 0): 4, (0, 1): 10, (1, 1): 5}[contender.plugin, contender.engine.invariant]

    monkeypatch.setattr(measure, "_time", step)
    monkeypatch.setattr(PeftEngine, "kernels", lambda e, _: {"tilewright::gemm" * e.plugin})
    rows = run("llama3-8b", adapters=0, invariant=True)
    assert list(rows) == [main.DEFAULT_MODE, main.OFF, main.ON]
    assert "| on / off | 1.00x | 2.00x |" in main.table(rows)
    assert "| on / default mode | 1.00x | 0.80x |" in main.table(rows)


def test_bits_that_follow_the_batch_get_no_figure(run, monkeypatch):
    def answer(engine, requests):
        return [Answer([1], [-1 - 2**-23 * (len(requests) > 1)]) for _ in requests]

    monkeypatch.setattr(PeftEngine, "answer", answer)
    with pytest.raises(Wrong, match=r"plug-in on: .* other bits alone than in a crowd"):
        run("llama3-8b", adapters=0, invariant=True)


def test_a_plain_qwen3_must_run_our_qk_norm(run, monkeypatch):
    with pytest.raises(Wrong, match="plug-in on: none of tilewright's CUDA kernels"):
        run("qwen3-8b", adapters=0)
    monkeypatch.setattr(PeftEngine, "kernels", lambda e, _: {"tilewright::qknorm_rope" * e.plugin})
    assert list(run("qwen3-8b", adapters=0)) == [main.OFF, main.ON]


@pytest.mark.parametrize("name", ["gptq", "awq", "int4", "int4-zeros", "int4-channel"])
def test_a_4_bit_checkpoint_holds_the_weight_that_it_stands_for(name):
    """By a reader that is tested on files from those formats' own writers."""
    weight = torch.randn(16, 256, generator=torch.Generator().manual_seed(0))
    tensors, rounded = formats.FORMATS[name].encode(weight)
    config = formats.config_of([formats.FORMATS[name]], [])
    read = Int4Weights.from_checkpoint(tensors, config, dtype=torch.bfloat16).dequantize()
    assert torch.equal(read.T, rounded.bfloat16())
    assert relative_error(rounded, weight) < 0.15


@pytest.mark.parametrize(("on", "is_timed"), [(0.6, True), (0.9, False)])
def test_a_quantised_model_is_held_to_vllms_own_error(run, monkeypatch, on, is_timed):
    def start(engine, folder, options):
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        assert (config["quant_method"], "enable_lora" in options) == ("fp8", False)
        (started := Future()).set_result(None)
        return started

    monkeypatch.setattr(PeftEngine, "start", start)
    monkeypatch.setattr(PeftEngine, "answer", lambda engine, _: [on if engine.plugin else 0.5])
    monkeypatch.setattr(
        PeftEngine, "kernels", lambda engine, _: {"tilewright::gemm" * engine.plugin}
    )
    monkeypatch.setattr(model.RandomModel, "errors", lambda _, __, answers: torch.tensor(answers))
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}
    with nullcontext() if is_timed else pytest.raises(Wrong, match=r"0\.50 without it"):
        assert list(run("qwen3-8b", None, format="fp8", **sizes)) == [main.OFF, main.ON]


@pytest.mark.parametrize(
    "bad",
    [
        ["--rounds=0"],
        ["--adapters=-1"],
        ["--adapters=0"],
        ["--option=enforce_eager"],
        ["--batch-invariant", "--engine=sglang"],
    ],
)
def test_bad_options_are_refused(bad, capsys):
    with pytest.raises(SystemExit):
        main.main(["llama3-8b", *bad])
    assert bad[0].partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(("option", "name"), [([], "vLLM"), (["--engine=sglang"], "SGLang")])
def test_it_says_when_there_is_no_engine(monkeypatch, option, name):
    monkeypatch.setattr(main, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=f"has no {name}"):
        main.main(["llama3-8b", *option])
