"""The requests that engines are checked with and timed on."""

import random
from pathlib import Path
from typing import NamedTuple

DECODE_SEQUENCES, DECODE_PROMPT, DECODE_STEPS = 32, 128, 128
PREFILL_TOKENS = 8000
MIN_VOCABULARY = 1000

# The longest span several blocks of the prefix cache, even in a model with recurrent layers.
_CHECKED_PROMPTS = (1, 2, 3, 16, 17, 31, 40, 63, 64, 65, 100, 129, 200, 300, 600, 1200)


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    adapter: int  # from 1, or 0 for the base model


class Answer(NamedTuple):
    tokens: list[int]
    logprobs: list[float]


def adapter_folder(model: Path, adapter: int) -> Path:
    return model / f"adapter{adapter}"


class Workload:
    """Prompts are new on every call, so that the prefix cache serves none by chance."""

    def __init__(self, adapters: int) -> None:
        self._adapters = adapters
        self._random = random.Random(0)

    def checks(self) -> list[list[Request]]:
        """Requests that end at different steps, and then some that continue their prompts."""
        first = [
            Request(self._prompt(length), 8 + place, -place % (self._adapters + 1))
            for place, length in enumerate(_CHECKED_PROMPTS)
        ]
        return [first, [r._replace(prompt=r.prompt + self._prompt(5)) for r in first[-3:]]]

    def prefill(self) -> list[Request]:
        return [Request(self._prompt(PREFILL_TOKENS), 1, min(self._adapters, 1))]

    def decode(self, steps: int) -> list[Request]:
        """A prefill, and so many steps after it."""
        return [
            Request(self._prompt(DECODE_PROMPT), 1 + steps, self._adapter(sequence))
            for sequence in range(DECODE_SEQUENCES)
        ]

    def _adapter(self, sequence: int) -> int:
        return 1 + sequence % self._adapters if self._adapters else 0

    def _prompt(self, length: int) -> list[int]:
        return self._random.choices(range(MIN_VOCABULARY), k=length)
