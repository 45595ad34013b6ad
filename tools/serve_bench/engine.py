"""A vLLM engine in a process of its own, since the plug-in is on or off for a whole process."""

import multiprocessing
import os
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tools.serve_bench.workload import Answer, Request, adapter_folder

_ENTRY_POINT = "[vllm.general_plugins]\ntilewright = tilewright.integrations.vllm:register\n"

_llm: Any = None  # in an engine's process


class Engine:
    """Its output goes to `folder / "log"`."""

    def __init__(self, folder: Path, *, plugin: bool) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process.submit(_prepare, folder, plugin)

    def start(self, model: Path, options: dict[str, Any]) -> Future[None]:
        return self._process.submit(_start, model, options)

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        return self._process.submit(_answer, requests).result()

    def seconds(self, requests: Sequence[Request]) -> float:
        return self._process.submit(_seconds, requests).result()

    def kernels(self, requests: Sequence[Request]) -> set[str]:
        """The names of those that the GPU runs for these requests."""
        return self._process.submit(_kernels, requests).result()

    def close(self) -> None:
        self._process.submit(_stop)
        self._process.shutdown()


class Profiled:
    """vLLM mixes this into its worker."""

    def start_listing_kernels(self) -> None:
        on_gpu = [torch.profiler.ProfilerActivity.CUDA]
        self._listing: Any = torch.profiler.profile(activities=on_gpu)
        self._listing.start()

    def list_kernels(self) -> list[str]:
        torch.cuda.synchronize()
        self._listing.stop()
        return list({event.name() for event in self._listing.profiler.kineto_results.events()})


def _prepare(folder: Path, plugin: bool) -> None:
    """Declares the plug-in's entry point too, which a checkout on the path does not have."""
    declaration = folder / "serve_bench-0.dist-info"
    declaration.mkdir(parents=True)
    (declaration / "METADATA").write_text("Name: serve_bench\nVersion: 0\n")
    (declaration / "entry_points.txt").write_text(_ENTRY_POINT)
    sys.path.append(str(folder))
    os.environ["TILEWRIGHT_VLLM"] = str(int(plugin))
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    with (folder / "log").open("w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    from vllm import LLM  # noqa: F401  (slow, so it overlaps the writing of the model)


def _start(model: Path, options: dict[str, Any]) -> None:
    from vllm import LLM

    global _llm
    _llm = LLM(str(model), worker_extension_cls=f"{__name__}.Profiled", **options)


def _stop() -> None:
    if _llm:
        _llm.llm_engine.engine_core.shutdown()


def _generate(requests: Sequence[Request], logprobs: int | None = None) -> list[Any]:
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    def lora(adapter: int) -> Any:
        folder = adapter_folder(Path(_llm.llm_engine.model_config.model), adapter)
        return LoRARequest(folder.name, adapter, str(folder)) if adapter else None

    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": logprobs}
    outputs = _llm.generate(
        [{"prompt_token_ids": request.prompt} for request in requests],
        [SamplingParams(max_tokens=request.new_tokens, **greedy) for request in requests],
        lora_request=[lora(request.adapter) for request in requests],
        use_tqdm=False,
    )
    return [output.outputs[0] for output in outputs]


def _answer(requests: Sequence[Request]) -> list[Answer]:
    answers = []
    for output in _generate(requests, logprobs=0):
        steps = zip(output.token_ids, output.logprobs, strict=True)
        answers.append(Answer(list(output.token_ids), [found[t].logprob for t, found in steps]))
    return answers


def _seconds(requests: Sequence[Request]) -> float:
    start = time.perf_counter()
    _generate(requests)
    return time.perf_counter() - start


def _kernels(requests: Sequence[Request]) -> set[str]:
    _llm.collective_rpc("start_listing_kernels")
    _generate(requests)
    return set(_llm.collective_rpc("list_kernels")[0])
