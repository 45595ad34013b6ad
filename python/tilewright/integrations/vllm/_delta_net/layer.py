"""Our subclass of vLLM's layer. It is vLLM's own in all but name until `take_over` has tried it.

This is imported while vLLM's own module is still being defined, so it imports little until it runs.
"""

from collections.abc import Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import _encode_layer_name

from tilewright import GATED_DELTA_CHUNK as CHUNK
from tilewright.integrations._compatibility import Incompatible, named_parameters, require_signature
from tilewright.integrations.vllm._delta_net import core
from tilewright.integrations.vllm._report import report

_VllmLayer: Any = object  # for mypy, which cannot know the other base


def subclass(layer: Any) -> type:
    """Raises `Incompatible` if the methods that we replace are not the ones that we know."""
    for name in ("forward_cuda", "_forward_core_fused_norm_packed"):
        theirs, expected = getattr(layer, name), named_parameters(getattr(DeltaNet, name))
        if expected[-1] == "qkvz_input" and "qkvz_input" not in named_parameters(theirs):
            del expected[-1]  # as in vLLM 0.33
        require_signature(theirs, expected)
    return type(f"Tilewright{layer.__name__}", (DeltaNet, layer), {})


def take_over(model: nn.Module) -> None:
    """Runs once the model is loaded, before vLLM sizes its cache's blocks or compiles anything."""
    obstacles: dict[Hashable, str | None] = {}
    for layer in model.modules():
        if isinstance(layer, DeltaNet) and not layer.is_served:
            kind = (*layer.get_state_shape(), layer.gqa_interleaved_layout, layer.backend)
            if kind not in obstacles:
                obstacles[kind] = report.obstacle_to("the delta net", partial(_try, layer))
            layer.obstacle = obstacles[kind]
            if not layer.obstacle:
                layer.serve()


def _try(layer: Any) -> None:
    from tilewright.integrations.vllm._delta_net import builder, scheduler, trial

    if len(layer.get_state_shape()) != 2:
        raise Incompatible("it keeps further states, as for ReplaySSM")
    scheduler.require_servable(layer)
    builder.require_known_methods()
    with torch.inference_mode():
        trial.require_same_results(layer)


class DeltaNet(_VllmLayer):  # type: ignore[misc]
    """Goes ahead of vLLM's layer among the bases of a class.

    vLLM has an op that hands a layer both projections and takes back the normed outputs, meant for
    steps with drafts. We send every batch through it, so vLLM splits its graphs as it always does.
    """

    backend: str | None = "cuda"  # nothing shows our other back ends to beat vLLM's kernels
    is_served = False
    obstacle: str | None = "it was not tried"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if envs.VLLM_BATCH_INVARIANT and self.cache_config.mamba_ssm_cache_dtype == "auto":
            self.cache_config.mamba_ssm_cache_dtype = "float32"

    def serve(self) -> None:
        self.is_served = True
        if self.cache_config.enable_prefix_caching:
            self._checkpoint_alignment = CHUNK  # whichever prefill vLLM would have chosen
        self._is_channels_first = is_conv_state_dim_first()
        self._options = {
            "eps": self.norm.eps,
            "gate_activation": self.norm.activation,
            "null_index": core.NULL_ROW,
            "backend": self.backend,
        }
        # From vLLM 0.36 on, its own way to that op overlaps the projections. It takes only bf16.
        self._overlaps = self.enable_fused_gdn_spec_decode = (
            getattr(self, "_ba_stream", None) is not None
            and self.model_config.dtype == torch.bfloat16
            and not self.gqa_interleaved_layout
        )

    def get_attn_backend(self) -> Any:
        from tilewright.integrations.vllm._delta_net.builder import Backend

        return Backend if self.is_served else super().get_attn_backend()

    def forward_cuda(self, hidden_states: Tensor, qkvz_input: Any = None) -> Any:
        if not self.is_served or self._overlaps:
            given = () if qkvz_input is None else (qkvz_input,)
            return super().forward_cuda(hidden_states, *given)
        qkvz, _ = self.in_proj_qkvz(hidden_states if qkvz_input is None else qkvz_input)
        ba, _ = self.in_proj_ba(hidden_states)
        if self.gqa_interleaved_layout:
            *parts, b, a = self.fix_query_key_value_ordering(qkvz, ba)
            qkvz, ba = torch.cat([part.flatten(1) for part in parts], 1), torch.cat([b, a], 1)
        out = qkvz.new_empty(qkvz.shape[0], self.num_v_heads // self.tp_size, self.head_v_dim)
        name = _encode_layer_name(self.prefix)
        torch.ops.vllm.qwen_gdn_attention_core_fused_norm_packed(qkvz, ba, out, layer_name=name)
        return self.out_proj(out.flatten(1))[0]

    def _forward_core_fused_norm_packed(
        self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor
    ) -> None:
        if not self.is_served:
            super()._forward_core_fused_norm_packed(mixed_qkvz, ba, core_attn_out)
            return
        batches = get_forward_context().attn_metadata
        batch = batches.get(self.prefix) if isinstance(batches, dict) else None
        if batch is None:  # vLLM is measuring its memory
            core_attn_out.zero_()
            return
        conv, (conv_state, state) = self.conv1d, self.kv_cache
        weight, (tokens, heads, dim) = conv.weight.flatten(1), core_attn_out.shape
        qkv, z = mixed_qkvz.split_with_sizes((weight.shape[0], heads * dim), 1)
        beta, g = self.split_ba(ba)
        pools = conv_state if self._is_channels_first else conv_state.mT, state
        core.run(
            batch.steps,
            batch.prompts,
            (qkv, z.view(tokens, heads, dim), g, beta),
            (weight, self.A_log, self.dt_bias, self.norm.weight, *pools),
            core_attn_out,
            self._options | {"conv_bias": conv.bias},
        )
