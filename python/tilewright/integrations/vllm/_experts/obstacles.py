"""What keeps a layer's experts with vLLM. Each function gives the reason, or None."""

from typing import Any

import torch
from vllm.platforms import current_platform

BLOCK = 128
_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def has_hopper() -> bool:
    return bool(current_platform.is_cuda() and current_platform.is_device_capability(90))


def in_layer(config: Any, is_fp8: bool) -> str | None:
    """All that is known before vLLM chooses kernels, from its `FusedMoEConfig`."""
    multiple = BLOCK if is_fp8 else 8
    sizes = config.hidden_dim, config.intermediate_size_per_partition
    found = {
        f"--moe-backend is {config.moe_backend}": config.moe_backend != "auto",
        "they have LoRA": config.is_lora_enabled,
        "they are not on a Hopper GPU": not has_hopper(),
        f"their dtype is {config.in_dtype}": config.in_dtype not in (torch.bfloat16, torch.float16),
        "they have biases": config.has_bias,
        f"their activation is {config.activation.value}": config.activation.value
        not in _ACTIVATIONS,
        "their activation is clamped": config.swiglu_limit is not None,
        f"their widths, {sizes}, are not multiples of {multiple}": any(n % multiple for n in sizes),
    }
    return next((why for why, holds in found.items() if holds), None)


def in_weights(experts: Any) -> str | None:
    """The rest, which shows once they are loaded."""
    config, scales = experts.quant_config, (experts.w1_scale, experts.w2_scale)
    if config.quant_dtype is not None or config.weight_quant_dtype is not None:
        is_fp8 = config.quant_dtype == config.weight_quant_dtype == torch.float8_e4m3fn
        if not is_fp8 or list(config.block_shape or ()) != [BLOCK, BLOCK]:
            return "their weights are neither 16-bit nor fp8 in blocks of 128 x 128"
        if any(scale.dtype != torch.float32 for scale in scales):
            return "their scales are not fp32"
    if experts.w1_bias is not None or experts.w2_bias is not None:
        return "they have biases"
    return None if experts.activation_config.clamp_limit is None else "their activation is clamped"
