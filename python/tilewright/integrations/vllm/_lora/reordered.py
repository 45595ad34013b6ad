"""Where vLLM runs a layer on other rows than it has mapped, which would mix the adapters up."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from tilewright.integrations.vllm._lora.punica import Punica
from tilewright.integrations.vllm._report import report


def follow_fast_prefill(model: nn.Module) -> None:
    """Under `--kv-sharing-fast-prefill`, a cross-decoder gets only the sampled tokens."""
    for owner in model.modules():
        if getattr(owner, "fast_prefill_enabled", False):
            decoder = owner.get_submodule("cross_decoder")
            wrappers = (vars(layer).get("punica_wrapper") for layer in decoder.modules())
            if punica := next((one for one in wrappers if isinstance(one, Punica)), None):
                # This hides the module from its owner's `forward`, and leaves it in the tree.
                vars(owner)["cross_decoder"] = partial(_cross_decode, decoder, punica)


def _cross_decode(decoder: nn.Module, punica: Punica, *args: Any, **kwargs: Any) -> Any:
    from vllm.forward_context import get_forward_context

    for step in (get_forward_context().attn_metadata or {}).values():
        if (tokens := getattr(step, "logits_indices_padded", None)) is not None:
            with punica.only_tokens(tokens[: step.num_logits_indices]):
                return decoder(*args, **kwargs)
    return decoder(*args, **kwargs)


def unless_towers_have_lora(supports: Callable[[Any, str], bool]) -> Callable[[Any, str], bool]:
    """An encoder's graphs take a step's images in order of size, so such a tower runs eagerly."""

    def supports_modality(graphs: Any, modality: str) -> bool:
        lora = graphs.vllm_config.lora_config
        if lora and lora.enable_tower_connector_lora:
            report.say_once("tilewright runs towers with LoRA outside their CUDA graphs")
            return False
        return supports(graphs, modality)

    return supports_modality
