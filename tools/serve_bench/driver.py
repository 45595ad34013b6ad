"""What the benchmark asks of an engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from tools.serve_bench.workload import Answer, Request


class Driver(Protocol):
    """Only `options` is called outside the engine's own process."""

    name: ClassVar[str]  # in lower case, it is the engine's package, and our integration's
    plugin_group: ClassVar[str]  # of entry points

    @staticmethod
    def options(model: Path, cache_gib: int, adapters: int, rank: int) -> dict[str, Any]:
        """Its defaults, but that the engines share the GPU and capture only the graphs they use."""

    @staticmethod
    def preload() -> None:
        """Imports the engine. That is slow, so it overlaps the writing of the model."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None: ...

    def generate(self, requests: Sequence[Request]) -> object:
        """Greedily, and with no log-probabilities."""

    def answer(self, requests: Sequence[Request]) -> list[Answer]: ...

    def kernels(self, requests: Sequence[Request]) -> set[str]: ...

    def stop(self) -> None: ...
