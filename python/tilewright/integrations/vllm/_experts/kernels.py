"""`moe_experts` behind the interface of vLLM's modular kernels."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

from tilewright import moe_experts


class Experts(TritonExperts):  # type: ignore[misc]
    """It takes the weights as vLLM's Triton kernels do, and so can leave any call to those.

    Names and order of arguments are vLLM's.
    """

    backend = "cuda"
    fixed_obstacle: str | None = None

    @property
    def obstacle(self) -> str | None:
        """Why vLLM's kernels run. A model may ask for these once its experts are built."""
        if self.post_gemm2_hook is not None or getattr(self, "defer_finalize", False):
            return "the model adds up their results itself"
        return "they have LoRA" if self._lora_context is not None else self.fixed_obstacle

    @property
    def expects_unquantized_inputs(self) -> bool:
        """We quantise tokens straight into their sorted rows, unless they must first travel."""
        if self.obstacle or sends_tokens(self.moe_config):
            return bool(super().expects_unquantized_inputs)
        return True

    def workspace_shapes(self, *args: Any, **kwargs: Any) -> tuple[tuple[int, ...], ...]:
        *workspaces, output = super().workspace_shapes(*args, **kwargs)
        return (*workspaces, output) if self.obstacle else ((0,), (0,), output)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> Any:
        if self.obstacle:
            return super().apply(
                *(output, hidden_states, w1, w2, topk_weights, topk_ids, activation),
                *(global_num_experts, expert_map, a1q_scale, a2_scale, workspace13, workspace2),
                *(expert_tokens_meta, apply_router_weight_on_input),
            )
        moe_experts(
            hidden_states,
            w1,
            w2,
            topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids,
            None if apply_router_weight_on_input else topk_weights.float(),
            activation=activation.value,
            expert_map=expert_map,
            scale_gate_up=self.w1_scale,
            scale_down=self.w2_scale,
            scale_x=a1q_scale,
            power_of_two=self.quant_dtype is not None and is_deep_gemm_e8m0_used(),
            out=output,
            backend=self.backend,
        )
        return None


def sends_tokens(layer_config: Any) -> bool:
    parallel = layer_config.moe_parallel_config
    return bool(parallel.use_all2all_kernels or parallel.dp_size * parallel.pcp_size > 1)
