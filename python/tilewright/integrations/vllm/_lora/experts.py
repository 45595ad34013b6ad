"""The LoRA of a layer of experts. vLLM's kernels for experts call it in place of their wrapper."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from tilewright import lora_moe_apply
from tilewright.integrations._compatibility import Incompatible, require_signature
from tilewright.integrations.vllm._lora.punica import Punica, Weights
from tilewright.integrations.vllm._lora.ranks import track_experts

# Of vLLM's kernels for experts, those that ask no more of a wrapper than `Experts` has.
_KERNELS = {"TritonExperts", "MarlinExperts", "UnfusedOAITritonExperts"}


def require_servable(layer: Any) -> None:
    kernels = type(layer._moe_kernel.fused_experts)
    if not type(layer).__module__.startswith("vllm."):
        raise Incompatible(f"{type(layer).__name__} is not a layer of vLLM's own")
    if not _KERNELS & {kind.__name__ for kind in kernels.__mro__}:
        raise Incompatible(f"the experts run on {kernels.__name__}")
    if layer.fully_sharded and layer.tp_size > 1:
        raise Incompatible("it is fully sharded")
    if layer.w2_lora_a_stacked[0].dtype != layer.moe_config.in_dtype:
        raise Incompatible("its adapters have another dtype than the model")
    require_signature(layer.set_lora, ["index", "lora_a", "lora_b"])


def adopt(layer: Any) -> None:
    """Must come before the layer hands a context to its kernels."""
    parallel = layer.moe_config.moe_parallel_config
    sizes = layer.local_num_experts, layer.moe_config.experts_per_token
    senders = parallel.dp_size * parallel.pcp_size
    experts = Experts(layer.punica_wrapper, *sizes, senders, track_experts(layer))
    build = type(layer)._build_lora_context
    layer._build_lora_context = lambda: replace(build(layer), punica_wrapper=experts)


class Experts:
    """Names and order of arguments are vLLM's, though most only serve to tune its own kernels.

    `ranks` is [2, L], for the two projections. A device may get the tokens of `senders` devices.
    """

    def __init__(
        self, punica: Punica, experts: int, top_k: int, senders: int, ranks: Tensor
    ) -> None:
        self._punica = punica
        self._plan = punica.plan_for_experts(experts, top_k, senders)
        self._w13_ranks, self._w2_ranks = ranks
        # Under data parallelism, vLLM sends these along with the tokens.
        self.token_mapping_meta = SimpleNamespace(token_lora_mapping=punica.padded_ids)

    def add_lora_w13(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Weights,
        lora_b_stacked: Weights,
        topk_ids: Tensor,
        topk_weights: Tensor,
        expert_map: Tensor | None,
        w1: Tensor,
        w2: Tensor,
        num_tokens: int,
        top_k_num: int,
        max_loras: int,
        adapter_enabled: Tensor,
        local_num_experts: int,
        top_k: int,
        num_slices: int,
        fully_sharded: bool,
        use_tuned_config: bool,
        add_inputs: bool = True,
        token_lora_mapping: Tensor | None = None,
    ) -> tuple[None, None, None, Tensor | None]:
        """Sorts for both projections. vLLM passes the results on to `add_lora_w2`."""
        ids = token_lora_mapping  # tokens from other ranks may have adapters when ours have none
        if ids is None:
            if self._punica.idle:
                return None, None, None, None
            ids = self._punica.padded_ids
        options = {"expert_map": expert_map, "adapter_enabled": adapter_enabled}
        self._plan.update(ids, topk_ids, **options, backend=self._punica.backend)
        self._apply(x, lora_a_stacked, lora_b_stacked, y, None, self._w13_ranks, add_inputs)
        return None, None, None, ids

    def add_lora_w2(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Weights,
        lora_b_stacked: Weights,
        topk_weights: Tensor,
        sorted_token_ids_lora: None,
        expert_ids_lora: None,
        num_tokens_post_padded_lora: None,
        token_lora_mapping: Tensor | None,
        num_tokens: int,
        w1: Tensor,
        w2: Tensor,
        top_k_num: int,
        max_loras: int,
        adapter_enabled: Tensor,
        top_k: int,
        fully_sharded: bool,
        tp_rank: int,
        use_tuned_config: bool,
        add_inputs: bool = True,
    ) -> None:
        if token_lora_mapping is not None:
            x, weights = x.view(num_tokens, top_k, x.shape[-1]), topk_weights.float()
            self._apply(x, lora_a_stacked, lora_b_stacked, y, weights, self._w2_ranks, add_inputs)

    def _apply(
        self,
        x: Tensor,
        a: Weights,
        b: Weights,
        y: Tensor,
        weights: Tensor | None,
        ranks: Tensor,
        add: bool,
    ) -> None:
        plan, backend, depth = self._plan, self._punica.backend, a[0].shape[-1]
        if x.shape[-1] > depth:  # the base weights may be padded
            x = x[..., :depth]
        y = y.view(x.shape[0], plan.top_k, y.shape[-1])
        lora_moe_apply(
            x, a, b, y, plan, topk_weights=weights, ranks=ranks, accumulate=add, backend=backend
        )
