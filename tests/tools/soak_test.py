"""The soak, with a stand-in for the engine that has one fault at a time."""

import math
from concurrent.futures import Future
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tools.serve_bench import model
from tools.serve_bench.measure import Wrong
from tools.serve_bench.workload import DECODE_SEQUENCES, Answer
from tools.soak import main
from tools.soak.server import HOST, REST_OF_GPU, TENSORS
from tools.soak.traffic import Load

LOAD = Load(requests=100, longest_prompt=300, longest_answer=40)


class StandIn:
    """Gives each request a token in each step. Its memory grows in the first two rounds."""

    def __init__(self, fault):
        self.fault, self.rounds = fault, 0
        self.running, self.loaded = {}, set()
        self.submitted, self.crowds, self.cancelled = [], set(), []

    def __call__(self, folder, *, plugin, driver, invariant):
        served = "nothing in this model" if self.fault == "idle" else "LoRA in 2 layers"
        (folder / "log").write_text(f"INFO tilewright 1.0 runs {served}.\n" * plugin)
        self.invariant = invariant
        return self

    def start(self, folder, options):
        self.options, started = options, Future()
        started.set_exception(OSError("no room") if self.fault == "start" else None)
        return started

    def call(self, method, *arguments):
        return getattr(self, method)(*arguments)

    def answer(self, requests):
        return [Answer([7] * one.new_tokens, [-1.0] * one.new_tokens) for one in requests]

    def submit(self, name, request):
        self.running[name] = request, []
        self.submitted.append(request)

    def cancel(self, names):
        for name in names if self.fault != "deaf" else ():
            self.cancelled.append(self.running.pop(name))

    def step(self):
        assert self.running, "vLLM would wait for ever"
        fault = self.fault if self.rounds > 2 else None
        if fault == "error":
            raise RuntimeError("an illegal memory access")
        self.crowds.add(len(self.running))
        logprob = {"bit": math.nextafter(-1, 0), "nan": math.nan}.get(fault, -1.0)
        finished = {}
        for name, (request, logprobs) in list(self.running.items()):
            logprobs.append(logprob)
            if len(logprobs) >= request.new_tokens - (fault == "short"):
                finished[name] = Answer([7] * len(logprobs), self.running.pop(name)[1])
        return finished

    def swap(self, adapter):
        busy = {request.adapter for request, _ in self.running.values()}
        assert adapter not in busy or self.fault == "deaf"
        self.loaded ^= {adapter}
        return adapter in self.loaded

    def memory(self):
        assert not self.running
        self.rounds += 1
        return {
            kind: (self.rounds if kind == self.fault else min(self.rounds, 2)) * 100 << 20
            for kind in (TENSORS, REST_OF_GPU, HOST)
        }

    def close(self):
        self.is_closed = True


@pytest.fixture
def soak(monkeypatch, tmp_path):
    def soak(engine, *options):
        reference = SimpleNamespace(save=lambda *_: None, offload=lambda: None)
        reference.errors = lambda *_: torch.tensor([2.0 * (engine.fault == "wrong")])
        monkeypatch.setattr(model, "RandomModel", lambda *_: reference)
        monkeypatch.setattr(main, "Engine", engine)
        arguments = main.parse(["llama3-8b", "--minutes=1", f"--out={tmp_path}", *options])
        return main.run(arguments, torch.device("cpu"), LOAD)

    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    monkeypatch.setattr(main, "monotonic", count(step=4).__next__)
    return soak


@pytest.mark.parametrize("seed", range(3))
def test_a_sound_engine_passes_a_load_that_is_mixed(seed, soak):
    said = soak(engine := StandIn(None), "--batch-invariant", f"--seed={seed}")
    for words in "runs LoRA", "adapters loaded", "adapters removed", "host 0 MiB", "kept its bits":
        assert words in said
    assert f"{3 * engine.rounds} probes" in said
    assert engine.invariant and engine.is_closed and engine.rounds > 5
    assert {request.adapter for request in engine.submitted} == set(range(13))
    assert engine.options["max_loras"] < engine.options["max_cpu_loras"] < 12
    lengths = {len(request.prompt) for request in engine.submitted}
    assert min(lengths) == 1 and 250 < max(lengths) <= 300 and len(lengths) > 100
    assert min(engine.crowds) == 1 and max(engine.crowds) > DECODE_SEQUENCES
    assert sum(0 < len(done) < request.new_tokens for request, done in engine.cancelled) > 20


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("start", "did not start: no room"),
        ("idle", "the plug-in serves nothing"),
        ("error", "raised RuntimeError: an illegal memory access"),
        ("bit", "other bits alone than in a crowd: token 0"),
        ("nan", "not finite"),
        ("short", r"got \d+ of its \d+ tokens"),
        ("deaf", "answered after it had ended"),
        ("wrong", "the last probes: log-probabilities are off"),
        *(
            (kind, f"after the warm-up: {kind} [0-9]+ MiB$")
            for kind in (TENSORS, REST_OF_GPU, HOST)
        ),
    ],
)
def test_each_fault_fails_it_and_the_log_is_kept(fault, message, soak, tmp_path):
    with pytest.raises(Wrong, match=message):
        soak(engine := StandIn(fault), "--batch-invariant")
    assert engine.is_closed
    assert "tilewright" in (tmp_path / "soak.log").read_text()


def test_bits_count_only_in_batch_invariant_mode(soak, monkeypatch):
    assert "bits" not in soak(StandIn("bit"), "--adapters=0")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(Wrong, match="other bits"):
        soak(StandIn("bit"))


def test_it_says_when_there_is_no_engine(monkeypatch):
    monkeypatch.setattr(main, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="has no vLLM"):
        main.main(["llama3-8b"])
