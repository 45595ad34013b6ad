"""A model and adapters with random weights: their files, and their log-probabilities in fp32."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import AutoConfig, AutoModelForCausalLM

from kernels.models import LLAMA_3_8B, QWEN_3_5_4B, Model
from tools.serve_bench.formats import FORMATS, quantise
from tools.serve_bench.oracles import import_without_fla
from tools.serve_bench.workload import Answer, Request, adapter_folder


class Preset(NamedTuple):
    config: dict[str, Any]
    adapters: int  # unless the command names a number
    layers: int  # likewise
    cache_gib: int


def _config(model_type: str, model: Model, **others: object) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
        "hidden_size": model.hidden,
        "intermediate_size": model.intermediate,
        "num_attention_heads": model.q_heads,
        "num_key_value_heads": model.kv_heads,
        "head_dim": model.head_dim,
        **others,
    }


_DELTA_NET = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "mamba_ssm_dtype": "float32",
}
_A3B = Model(hidden=2048, q_heads=32, kv_heads=4, intermediate=6144)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_8B = Model(hidden=4096, q_heads=32, kv_heads=8, intermediate=12288)
PRESETS = {
    "llama3-8b": Preset(_config("llama", LLAMA_3_8B, vocab_size=128256), 16, 32, 2),
    "qwen3.5-4b": Preset(
        _config("qwen3_5_text", QWEN_3_5_4B, vocab_size=248320, **_DELTA_NET), 0, 32, 8
    ),
    "qwen3-30b-a3b": Preset(_config("qwen3_moe", _A3B, vocab_size=151936, **_EXPERTS), 16, 8, 1),
    "qwen3-8b": Preset(_config("qwen3", _8B, vocab_size=151936), 16, 36, 2),
}


class RandomModel:
    """Each adapter touches every projection, with a scale of 1."""

    def __init__(
        self, config: dict[str, Any], adapters: int, rank: int, device: torch.device
    ) -> None:
        import_without_fla()
        torch.manual_seed(0)
        with device:
            config_object = AutoConfig.for_model(**config)
            self._model = AutoModelForCausalLM.from_config(config_object, dtype=torch.bfloat16)
            for block in list(self._model.modules()):
                if hasattr(block, "experts"):
                    block.experts = _Experts(block.experts, lambda: len(self._row_adapters))
        self._model.eval().requires_grad_(False)
        for name, parameter in self._model.named_parameters():
            if name.endswith("dt_bias"):  # a state that is soon forgotten would hide its faults
                parameter.uniform_(-8, -4)
        self._adapters, self._rank, self._device = adapters, rank, device
        self._row_adapters: list[int] = []
        self._lora = {
            name: self._draw_lora(module)
            for name, module in self._model.get_decoder().named_modules(prefix="model")
            if isinstance(module, nn.Linear) and adapters
        }

    def _draw_lora(self, projection: nn.Linear) -> tuple[Tensor, Tensor]:
        """A and B for each adapter, on the host. Those of adapter 0 are zeros."""
        width, k = projection.weight.shape
        a = torch.randn(self._adapters + 1, self._rank, k, device=self._device) / k**0.5
        b = torch.randn(self._adapters + 1, width, self._rank, device=self._device)
        b[0] = 0
        lora = a.bfloat16().cpu(), (b * 0.3 / self._rank**0.5).bfloat16().cpu()
        projection.register_forward_hook(partial(self._add_lora, *lora))
        return lora

    def _add_lora(self, a: Tensor, b: Tensor, _: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        a, b = (weights[self._row_adapters].to(output) for weights in (a, b))
        return output.baddbmm_(inputs[0] @ a.mT, b.mT)

    def save(self, folder: Path, formats: Sequence[str] = ()) -> None:
        """Adapter n goes to `adapter_folder(folder, n)`, as PEFT saves it.

        With `formats`, which the layers take in turn, this model's own weights are rounded too.
        """
        weights, config = self._model.state_dict(), self._model.config
        if formats:
            weights, config.quantization_config = quantise(weights, [FORMATS[f] for f in formats])
        if "linear_attention" in (kinds := getattr(config, "layer_types", None) or []):
            # Released checkpoints have this, and SGLang needs it. transformers drops it.
            config.full_attention_interval = [*kinds, "full_attention"].index("full_attention") + 1
        self._model.save_pretrained(folder, state_dict=weights, save_original_format=False)
        self._save_adapters(folder)

    def _save_adapters(self, folder: Path) -> None:
        targets = sorted({name.rpartition(".")[2] for name in self._lora})
        config = {"peft_type": "LORA", "r": self._rank, "lora_alpha": self._rank}
        for adapter in range(1, self._adapters + 1):
            own = adapter_folder(folder, adapter)
            own.mkdir()
            tensors = {
                f"base_model.model.{name}.lora_{letter}.weight": weights[adapter].clone()
                for name, pair in self._lora.items()
                for letter, weights in zip("AB", pair, strict=True)
            }
            save_file(tensors, own / "adapter_model.safetensors")
            (own / "adapter_config.json").write_text(
                json.dumps(config | {"target_modules": targets})
            )

    def offload(self) -> None:
        """Leaves the device to the engines. From now on a weight visits it, in fp32, when used."""
        for module in list(self._model.modules()):
            for name, parameter in list(module.named_parameters(recurse=False)):
                parameter.data = parameter.data.cpu()
                parametrize.register_parametrization(
                    module, name, _Fetch(self._device), unsafe=True
                )
        torch.cuda.empty_cache()

    @torch.no_grad()
    def errors(self, requests: Sequence[Request], answers: Sequence[Answer]) -> Tensor:
        """For each token: how far its log-probability is off, or it is behind the best, if more."""
        texts = [r.prompt + answer.tokens for r, answer in zip(requests, answers, strict=True)]
        tokens = nn.utils.rnn.pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
        self._row_adapters = [request.adapter for request in requests]
        states = self._model.get_decoder()(tokens.to(self._device), use_cache=False)[0]
        before = [
            row[len(request.prompt) - 1 : len(text) - 1]
            for row, request, text in zip(states, requests, texts, strict=True)
        ]
        logprobs = self._model.lm_head(torch.cat(before)).log_softmax(-1).cpu()
        chosen = [token for answer in answers for token in answer.tokens]
        true = logprobs[range(len(chosen)), chosen]
        claimed = torch.tensor([logprob for answer in answers for logprob in answer.logprobs])
        del states, before
        torch.cuda.empty_cache()
        return torch.maximum((claimed - true).abs(), logprobs.amax(-1) - true)


class _Experts(nn.ModuleList):
    """Made of linear layers, which take adapters as any other does. Each sees every token."""

    def __init__(self, stacked: Any, rows: Callable[[], int]) -> None:
        super().__init__()
        self._rows = rows
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(expert := nn.ModuleDict())
            for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                width, k = weight.shape
                expert[f"{name}_proj"] = projection = nn.Linear(k, width, bias=False, device="meta")
                projection.weight = nn.Parameter(weight.clone())

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        rows, total = x.view(self._rows(), -1, x.shape[-1]), torch.zeros_like(x)
        for index, (gate, up, down) in enumerate(expert.children() for expert in self):
            y = down(nn.functional.silu(gate(rows)) * up(rows)).view_as(x)
            total += (weights * (chosen == index)).sum(1, keepdim=True) * y
        return total


class _Fetch(nn.Module):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def forward(self, weight: Tensor) -> Tensor:
        return weight.to(self._device).float()
