"""Rounds of mixed load, with each answer checked as it comes."""

import math
import random
from collections import Counter
from itertools import count
from typing import NamedTuple

from tools.serve_bench.engine import Engine
from tools.serve_bench.measure import Wrong, require_same_bits
from tools.serve_bench.workload import DECODE_SEQUENCES, MIN_VOCABULARY, Answer, Request

_CANCELLED = 0.2  # the share of requests that are, unless they finish first
_CONTINUED = 0.15  # and of those that start as an earlier one, for the prefix cache
_SWAPS = 0.1  # for each request
_MAX_CROWD = DECODE_SEQUENCES * 3 // 2  # more than the engine runs at once


class Load(NamedTuple):
    requests: int = 150  # in a round, besides the probes
    longest_prompt: int = 6000
    longest_answer: int = 200


class Traffic:
    """Probes are requests that are first answered alone, and then again in every round."""

    def __init__(
        self, engine: Engine, load: Load, adapters: int, *, invariant: bool, seed: int
    ) -> None:
        self._engine, self._load, self._adapters = engine, load, adapters
        self._invariant, self._random, self._names = invariant, random.Random(seed), count()
        self._running: dict[str, Request] = {}
        self._cancel_at: dict[str, int] = {}  # by a request's name, a step
        self.counts: Counter[str] = Counter()
        lengths = 5, load.longest_prompt // 30 + 1, load.longest_prompt // 4 + 1
        self.probes = [
            Request(self._prompt(length), load.longest_answer // 4 + 1, min(place, adapters))
            for place, length in enumerate(lengths)
        ]
        self._alone = [engine.answer([probe])[0] for probe in self.probes]
        self.latest = list(self._alone)  # the probes' answers

    def run_round(self) -> None:
        """Ends with the engine idle. The crowd changes its size as it goes."""
        waiting, crowd = self._requests(), 1
        while waiting or self._running:
            if self._random.random() < 0.05:
                crowd = self._size(_MAX_CROWD)
            while waiting and len(self._running) < crowd:
                self._submit(waiting.pop())
            self._step()
            self._cancel()

    def _requests(self) -> list[Request]:
        requests: list[Request] = []
        for _ in range(self._load.requests):
            prompt = self._prompt(self._size(self._load.longest_prompt))
            adapter = self._random.randint(0, self._adapters)
            if requests and self._random.random() < _CONTINUED:
                start, _, adapter = self._random.choice(requests)
                prompt = (start + prompt)[: self._load.longest_prompt]
            requests.append(Request(prompt, self._size(self._load.longest_answer), adapter))
        requests += self.probes
        self._random.shuffle(requests)
        return requests

    def _submit(self, request: Request) -> None:
        if self._random.random() < _SWAPS:
            self._swap_an_idle_adapter()
        name = str(next(self._names))
        self._engine.call("submit", name, request)
        self._running[name] = request
        if request not in self.probes and self._random.random() < _CANCELLED:
            self._cancel_at[name] = self.counts["steps"] + self._size(request.new_tokens)

    def _swap_an_idle_adapter(self) -> None:
        busy = {request.adapter for request in self._running.values()}
        if idle := [adapter for adapter in range(1, self._adapters + 1) if adapter not in busy]:
            is_loaded = self._engine.call("swap", self._random.choice(idle))
            self.counts["adapters loaded" if is_loaded else "adapters removed"] += 1

    def _step(self) -> None:
        self.counts["steps"] += 1
        for name, answer in self._engine.call("step").items():
            if name not in self._running:
                raise Wrong(f"request {name} was answered after it had ended")
            self._cancel_at.pop(name, None)
            self._check(self._running.pop(name), answer)

    def _cancel(self) -> None:
        if due := [name for name, step in self._cancel_at.items() if step <= self.counts["steps"]]:
            self._engine.call("cancel", due)
            for name in due:
                del self._running[name], self._cancel_at[name]
            self.counts["cancelled"] += len(due)

    def _check(self, request: Request, answer: Answer) -> None:
        which = f"a prompt of {len(request.prompt)} tokens with adapter {request.adapter}"
        if len(answer.tokens) != request.new_tokens:
            raise Wrong(f"{which} got {len(answer.tokens)} of its {request.new_tokens} tokens")
        if not all(map(math.isfinite, answer.logprobs)):
            raise Wrong(f"{which} got log-probabilities that are not finite")
        self.counts["answered"] += 1
        if request in self.probes:
            place = self.probes.index(request)
            if self._invariant:
                require_same_bits(which, self._alone[place], answer)
            self.latest[place] = answer
            self.counts["probes"] += 1

    def _size(self, most: int) -> int:
        """From 1, with each doubling as likely as any other."""
        return round(most ** self._random.random())

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(MIN_VOCABULARY), k=length)
