"""Our plug-in for vLLM, and LoRA kernels in its calling convention. See docs/vllm.md.

Importing this does not need vLLM.
"""

from tilewright._runtime import modes
from tilewright.integrations.vllm._lora.kernels import LoRAKernelMeta, lora_expand, lora_shrink

__all__ = ["LoRAKernelMeta", "lora_expand", "lora_shrink", "register", "unregister"]


def register() -> None:
    """The entry point that vLLM calls in each process. It does nothing unless TILEWRIGHT_VLLM=1."""
    if modes.is_set("TILEWRIGHT_VLLM"):
        from tilewright.integrations.vllm import _plugin

        _plugin.install()


def unregister() -> None:
    """Undo `register` in this process. Models that vLLM has already built keep our kernels."""
    from tilewright.integrations.vllm import _plugin

    _plugin.uninstall()
