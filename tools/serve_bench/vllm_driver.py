"""The `Driver` of `vllm.LLM`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from tools.serve_bench.workload import DECODE_SEQUENCES, Answer, Request, adapter_folder


class Vllm:
    name: ClassVar[str] = "vLLM"
    plugin_group: ClassVar[str] = "vllm.general_plugins"
    worker_extension: ClassVar[str] = f"{__name__}.Profiled"

    @staticmethod
    def options(model: Path, cache_gib: int, adapters: int, rank: int) -> dict[str, Any]:
        lora = {"enable_lora": True, "max_loras": adapters, "max_lora_rank": rank}
        return {
            "skip_tokenizer_init": True,
            "kv_cache_memory_bytes": cache_gib << 30,
            "gpu_memory_utilization": 0.02,  # only has to be free, since the cache's size is given
            "max_num_seqs": DECODE_SEQUENCES,
            "max_num_batched_tokens": 8192,  # as under `vllm serve`
            **(lora if adapters else {}),
        }

    @staticmethod
    def preload() -> None:
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        from vllm import LLM  # noqa: F401

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from vllm import LLM

        self._model = model
        self._llm = LLM(str(model), worker_extension_cls=self.worker_extension, **options)

    def generate(self, requests: Sequence[Request], logprobs: int | None = None) -> list[Any]:
        outputs = self._llm.generate(
            [{"prompt_token_ids": request.prompt} for request in requests],
            [greedy(request, logprobs) for request in requests],
            lora_request=[self.lora(request.adapter) for request in requests],
            use_tqdm=False,
        )
        return [output.outputs[0] for output in outputs]

    def lora(self, adapter: int) -> Any:
        from vllm.lora.request import LoRARequest

        folder = adapter_folder(self._model, adapter)
        return LoRARequest(folder.name, adapter, str(folder)) if adapter else None

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        return [answer_of(output) for output in self.generate(requests, logprobs=0)]

    def kernels(self, requests: Sequence[Request]) -> set[str]:
        self._llm.collective_rpc("start_listing_kernels")
        self.generate(requests)
        return set(self._llm.collective_rpc("list_kernels")[0])

    def stop(self) -> None:
        self._llm.llm_engine.engine_core.shutdown()


def greedy(request: Request, logprobs: int | None) -> Any:
    from vllm import SamplingParams

    options = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": logprobs}
    return SamplingParams(max_tokens=request.new_tokens, **options)


def answer_of(output: Any) -> Answer:
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return Answer(list(output.token_ids), [found[token].logprob for token, found in steps])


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
