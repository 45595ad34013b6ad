"""The LoRA of a layer of experts, as the hooks that SGLang's kernels call after each GEMM."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from sglang.srt.lora.lora_moe_runners import LoRAHooks
from sglang.srt.model_executor.runner import get_is_capture_mode
from torch import Tensor

from tilewright import MoeLoraPlan, lora_moe_apply
from tilewright.integrations.sglang._lora.backend import capacity_for

# Layers run one after another, so those of a size share a plan. It outlives any CUDA graph.
_shared_plan = cache(partial(MoeLoraPlan, elastic=True))


def adopt(layer: Any) -> None:
    """Marks the layer's `LoRAInfo`, which is all that `build_lora_hooks` learns of it."""
    describe = type(layer)._get_lora_info

    def marked() -> Any:
        info = describe(layer)
        info.is_for_tilewright = True
        return info

    layer._get_lora_info = marked


def unless_adopted(original: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def build_lora_hooks(hidden_states: Tensor, lora_info: Any, topk_ids: Tensor) -> Any:
        if getattr(lora_info, "is_for_tilewright", False):
            return hooks(lora_info, topk_ids)
        return original(hidden_states, lora_info, topk_ids)

    return build_lora_hooks


def hooks(info: Any, topk_ids: Tensor, backend: str | None = None) -> Any:
    """SGLang has multiplied each adapter's scale into its B."""
    if not (info.has_active_lora or get_is_capture_mode()):
        return LoRAHooks()
    tokens, top_k = topk_ids.shape
    slots, experts, rank, _ = info.down_lora_a_weights.shape
    plan = _shared_plan(slots, experts, capacity_for(tokens), top_k, topk_ids.device)
    plan.update(info.token_lora_mapping[:tokens], topk_ids, backend=backend)

    def add(x: Tensor, a: Tensor, b: Tensor, y: Tensor, weights: Tensor | None) -> None:
        slices = a.split(rank, dim=2)
        operands = x[..., : a.shape[-1]], slices, b.chunk(len(slices), dim=2), y  # x may be padded
        lora_moe_apply(
            *operands, plan, topk_weights=weights, ranks=info.lora_ranks, backend=backend
        )

    def after_gate_up(x: Tensor, y: Tensor, _weights: Tensor, _ids: Tensor) -> None:
        add(x, info.gate_up_lora_a_weights, info.gate_up_lora_b_weights, y, None)

    def after_down(x: Tensor, y: Tensor, weights: Tensor, _ids: Tensor) -> None:
        pairs = x.unflatten(0, (tokens, top_k))
        add(pairs, info.down_lora_a_weights, info.down_lora_b_weights, y, weights.float())

    return LoRAHooks(after_gate_up=after_gate_up, after_down=after_down)
