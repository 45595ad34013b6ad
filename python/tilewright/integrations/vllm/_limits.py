"""Settings of a server in which several parts stay with vLLM. A limit is a reason, or None."""

from typing import Any

import torch
from vllm.config import get_current_vllm_config


def off_hopper(device: torch.device) -> str | None:
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        return "nothing shows our kernels to beat its own off Hopper"
    return None


def not_16_bit() -> str | None:
    dtype = get_current_vllm_config().model_config.dtype
    return None if dtype in (torch.bfloat16, torch.float16) else f"it runs in {dtype}"


def divided_context() -> str | None:
    parallel = get_current_vllm_config().parallel_config
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        return "its context is divided among GPUs"
    return None


def has_own_kernel(op: Any) -> bool:
    """Whether it is a `CustomOp` that launches a kernel of vLLM's, and is not left to Inductor."""
    return hasattr(op, "_enforce_enable") and bool(op._enforce_enable or op.enabled())
