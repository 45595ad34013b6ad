"""The `Driver` of `sglang.Engine`."""

import gzip
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from tools.serve_bench.workload import DECODE_SEQUENCES, Answer, Request, adapter_folder

_STATES_PER_REQUEST = 5  # of a recurrent layer, with the prefix cache and the overlap scheduler


class Sglang:
    name: ClassVar[str] = "SGLang"
    plugin_group: ClassVar[str] = "sglang.srt.plugins"

    @staticmethod
    def options(model: Path, cache_gib: int, adapters: int, rank: int) -> dict[str, Any]:
        """It sizes its caches in tokens and in states, not in bytes."""
        folders = [adapter_folder(model, adapter) for adapter in range(1, adapters + 1)]
        lora = {
            "lora_paths": {folder.name: str(folder) for folder in folders},
            "max_device_loras": adapters + 1,  # the base model takes a slot
            "max_lora_rank": rank,
        }
        return {
            "skip_tokenizer_init": True,
            "max_total_tokens": 16384,
            "max_mamba_cache_size": _STATES_PER_REQUEST * DECODE_SEQUENCES,
            "mem_fraction_static": 0.9,  # only a ceiling, since the caches' sizes are given
            "max_running_requests": DECODE_SEQUENCES,
            "log_level": "info",  # as under `sglang serve`
            **(lora if adapters else {}),
        }

    @staticmethod
    def preload() -> None:
        from sglang.srt.entrypoints.engine import Engine  # noqa: F401

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        from sglang.srt.entrypoints.engine import Engine

        self._model = model
        self._engine = Engine(model_path=str(model), **options)

    def generate(self, requests: Sequence[Request], logprobs: bool = False) -> list[Any]:
        greedy = {"temperature": 0, "ignore_eos": True}
        names = [
            adapter_folder(self._model, r.adapter).name if r.adapter else None for r in requests
        ]
        outputs: list[Any] = self._engine.generate(
            input_ids=[request.prompt for request in requests],
            sampling_params=[greedy | {"max_new_tokens": r.new_tokens} for r in requests],
            lora_path=names if any(names) else None,  # without LoRA, it refuses a list of None
            return_logprob=logprobs,
        )
        return outputs

    def answer(self, requests: Sequence[Request]) -> list[Answer]:
        answers = []
        for output in self.generate(requests, logprobs=True):
            logprobs, tokens, _ = zip(*output["meta_info"]["output_token_logprobs"], strict=True)
            answers.append(Answer(list(tokens), list(logprobs)))
        return answers

    def kernels(self, requests: Sequence[Request]) -> set[str]:
        with tempfile.TemporaryDirectory() as folder:
            bare = {"with_stack": False, "record_shapes": False}
            self._engine.start_profile(output_dir=folder, activities=["CPU", "GPU"], **bare)
            self.generate(requests)
            self._engine.stop_profile()
            with gzip.open(min(Path(folder).glob("*.trace.json.gz"))) as trace:
                events = json.load(trace)["traceEvents"]
        return {event["name"] for event in events if event.get("cat") == "kernel"}

    def stop(self) -> None:
        self._engine.shutdown()
