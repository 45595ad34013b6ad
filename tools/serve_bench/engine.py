"""An engine in a process of its own, since the plug-in is on or off for a whole process."""

import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from tools.serve_bench.driver import Driver
from tools.serve_bench.vllm_driver import Vllm
from tools.serve_bench.workload import Answer, Request

_running: Any = None  # the driver, in an engine's process


class Engine:
    """Its output goes to `folder / "log"`. `invariant` is vLLM's batch-invariant mode."""

    def __init__(
        self, folder: Path, *, plugin: bool, driver: type[Driver] = Vllm, invariant: bool = False
    ) -> None:
        self._driver = driver
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_prepare, driver, folder, plugin, invariant)

    def start(self, model: Path, options: dict[str, Any]) -> Future[None]:
        return self._process.submit(_start, self._driver, model, options)

    def call(self, method: str, *arguments: object) -> Any:
        """One of the driver's."""
        return self._process.submit(_call, method, *arguments).result()

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        return self.call("answer", requests)

    def seconds(self, requests: Sequence[Request]) -> float:
        return self._process.submit(_seconds, requests).result()

    def kernels(self, requests: Sequence[Request]) -> set[str]:
        """The names of those that the GPU runs for these requests."""
        return self.call("kernels", requests)

    def close(self) -> None:
        with suppress(BrokenExecutor):  # SGLang ends its whole process when a part of it fails
            self._process.submit(_stop)
        self._process.shutdown()


def declare(folder: Path, package: str, entry_points: str) -> None:
    """With `folder` on the path, Python finds these as it does an installed package's."""
    declaration = folder / f"{package}-0.dist-info"
    declaration.mkdir(parents=True)
    (declaration / "METADATA").write_text(f"Name: {package}\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(entry_points)


def _prepare(driver: type[Driver], folder: Path, plugin: bool, invariant: bool) -> None:
    """Declares the plug-in's entry point too, which a checkout on the path does not have."""
    package = driver.name.lower()
    entry_point = f"tilewright = tilewright.integrations.{package}:register"
    declare(folder, "serve_bench", f"[{driver.plugin_group}]\n{entry_point}\n")
    sys.path.append(str(folder))
    os.environ[f"TILEWRIGHT_{package.upper()}"] = str(int(plugin))
    os.environ["VLLM_BATCH_INVARIANT"] = str(int(invariant))
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    driver.preload()


def _start(driver: type[Driver], model: Path, options: dict[str, Any]) -> None:
    global _running
    _running = driver(model, options)


def _stop() -> None:
    if _running:
        _running.stop()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_running, method)(*arguments)


def _seconds(requests: Sequence[Request]) -> float:
    start = time.perf_counter()
    _running.generate(requests)
    return time.perf_counter() - start
