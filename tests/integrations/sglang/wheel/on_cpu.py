"""What lets SGLang's LoRA, and ours in it, run on a CPU."""

from functools import wraps

import torch

from tilewright._runtime import triton_support

_FACTORIES = ("arange", "empty", "full", "ones", "tensor", "zeros")


def allow_lora(patch=setattr):
    """There is no pinned memory and no `cuda` back end. Only SGLang's kernels are interpreted."""
    from sglang.kernels.ops.lora.dense import lora_tuning_config

    from tilewright.integrations.sglang._lora import trials

    for name in _FACTORIES:
        patch(torch, name, _unpinned(getattr(torch, name)))
    patch(torch.Tensor, "pin_memory", lambda tensor: tensor)
    patch(lora_tuning_config, "get_device_name", lambda: "cpu")
    patch(trials, "KERNELS", None)
    patch(triton_support, "INTERPRETING", False)


def allow_models(patch=setattr):
    """With no platform, RoPE would import a kernel from vLLM. This keeps it to PyTorch."""
    from sglang.srt.layers.rotary_embedding import base

    allow_lora(patch)
    patch(base, "_is_cpu", True)


def _unpinned(factory):
    @wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        return factory(*args, **kwargs)

    return make
