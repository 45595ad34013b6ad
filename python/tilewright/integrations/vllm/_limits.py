"""Settings of a server in which several parts stay with vLLM. Each gives the reason, or None."""

import torch
from vllm.config import get_current_vllm_config


def off_hopper(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        return "nothing shows our kernels to beat its own off Hopper"
    return None


def divided_context() -> str | None:
    parallel = get_current_vllm_config().parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "its context is divided among GPUs"
    return None
