"""vLLM, a step at a time. This runs in the engine's process."""

from collections.abc import Sequence

import torch

from tools.serve_bench.vllm_driver import Vllm, answer_of, greedy
from tools.serve_bench.workload import Answer, Request

TENSORS, REST_OF_GPU, HOST = "GPU tensors", "GPU outside torch", "host"


class Server(Vllm):
    worker_extension = f"{__name__}.Weighed"

    def submit(self, name: str, request: Request) -> None:
        prompt, lora = {"prompt_token_ids": request.prompt}, self.lora(request.adapter)
        self._llm.llm_engine.add_request(name, prompt, greedy(request, 0), lora_request=lora)

    def cancel(self, names: Sequence[str]) -> None:
        self._llm.llm_engine.abort_request(list(names))

    def step(self) -> dict[str, Answer]:
        """The requests that it has finished."""
        outputs = self._llm.llm_engine.step()
        return {one.request_id: answer_of(one.outputs[0]) for one in outputs if one.finished}

    def swap(self, adapter: int) -> bool:
        """Removes it if it is loaded, or else loads it. Says whether it did load it."""
        engine = self._llm.llm_engine
        if is_absent := adapter not in engine.list_loras():
            engine.add_lora(self.lora(adapter))
        else:
            engine.remove_lora(adapter)
        return is_absent

    def memory(self) -> dict[str, int]:
        """Bytes, in all its processes and GPUs, with no adapter loaded."""
        import psutil  # which comes with vLLM

        for adapter in self._llm.llm_engine.list_loras():
            self.swap(adapter)
        ranks, own = self._llm.collective_rpc("weigh"), psutil.Process()
        host = sum(process.memory_info().rss for process in (own, *own.children(recursive=True)))
        return {HOST: host} | {kind: sum(rank[kind] for rank in ranks) for kind in ranks[0]}


class Weighed:
    """vLLM mixes this into its worker."""

    def weigh(self) -> dict[str, int]:
        """What torch keeps in reserve is left out: it follows the order of sizes, and no leak."""
        if not torch.cuda.is_initialized():
            return {}
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        outside = total - free - torch.cuda.memory_reserved()
        return {TENSORS: torch.cuda.memory_allocated(), REST_OF_GPU: outside}
