"""Asks each integration whether it serves the installed release of its engine."""

import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec

_ENGINES = ("vllm", "sglang", "transformers", "peft", "diffusers", "fla")


def verdicts() -> Iterator[tuple[str, str]]:
    """Each engine's module, and its release with what its integration says."""
    distributions = packages_distributions()

    def verdict(engine: str) -> str:
        if engine not in distributions or not find_spec(engine):
            return "not installed"
        return f"{version(distributions[engine][0])}, {_ask(engine)}"

    with ThreadPoolExecutor() as pool:
        yield from zip(_ENGINES, pool.map(verdict, _ENGINES), strict=True)


def _ask(engine: str) -> str:
    """In another process: to import an engine is slow, may fail, and changes torch's settings."""
    command = [sys.executable, "-m", f"tilewright.integrations.{engine}"]
    answer = subprocess.run(command, capture_output=True, text=True, check=False)
    if found := re.search("^verdict: (.*)", answer.stdout, re.MULTILINE):
        return found[1]
    last_words = answer.stderr.strip().rpartition("\n")[2]
    return f"not served: {last_words or f'its trial ended with status {answer.returncode}'}"
