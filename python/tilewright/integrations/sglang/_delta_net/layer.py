"""Our `forward` for SGLang's layers. Their projections stay SGLang's, LoRA and all."""

from collections.abc import Callable, Collection
from types import MethodType
from typing import Any

import torch
from sglang.kernels.ops.attention.triton_gdn_fused_proj import fused_qkvzba_split_reshape_cat
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph import (
    eager_on_graph,
    is_in_breakable_cuda_graph,
)
from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch
from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope
from torch import Tensor

from tilewright.integrations.sglang._delta_net import core

Split = Callable[[Any, Tensor, Tensor], tuple[Tensor, ...]]  # to qkv, z, g and beta


def _split_by_kind(layer: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    sizes = layer.attn
    qkv, z = qkvz.split_with_sizes((sizes.q_dim + sizes.k_dim + sizes.v_dim, sizes.v_dim), 1)
    beta, g = ba.chunk(2, 1)
    return qkv, z.unflatten(1, (sizes.num_v_heads, sizes.head_v_dim)), g, beta


def _split_by_key_head(layer: Any, qkvz: Tensor, ba: Tensor) -> tuple[Tensor, ...]:
    sizes = layer.attn
    if sizes.num_v_heads // sizes.num_k_heads in (1, 2, 4):  # all that SGLang's kernel takes
        qkv, z, beta, g = fused_qkvzba_split_reshape_cat(
            qkvz, ba, sizes.num_k_heads, sizes.num_v_heads, sizes.head_k_dim, sizes.head_v_dim
        )
        return qkv, z, g, beta
    *parts, z, beta, g = layer.fix_query_key_value_ordering(qkvz, ba)
    return torch.cat([part.flatten(1) for part in parts], 1), z, g, beta


LAYOUTS: dict[str, Split] = {
    "Qwen3_5GatedDeltaNet.forward": _split_by_kind,
    "Qwen3GatedDeltaNet.forward": _split_by_key_head,
}


def serve(layer: Any, split: Split, modes: Collection[Any]) -> None:
    """Batches of any other `ForwardMode` keep SGLang's `forward`, which shares our pools."""
    layer.tilewright_split, layer.tilewright_modes = split, tuple(modes)
    layer.forward = MethodType(forward, layer)


def forward(self: Any, hidden_states: Tensor, forward_batch: Any) -> Any:
    mode = forward_batch.forward_mode
    if mode not in self.tilewright_modes:
        return type(self).forward(self, hidden_states, forward_batch)
    inputs = self.tilewright_split(self, *self._forward_input_proj(hidden_states))
    out = inputs[0].new_empty(inputs[1].shape)
    if mode.is_extend() and is_in_prefill_graph_scope() and is_in_breakable_cuda_graph():
        _run_between_graphs(self, inputs, out)
    else:
        core.run(self, forward_batch, inputs, out)
    return self.out_proj(out.flatten(1))[0]


@eager_on_graph
def _run_between_graphs(layer: Any, inputs: tuple[Tensor, ...], out: Tensor) -> None:
    """Each replay calls this with the tensors of the capture, under a batch of its own."""
    core.run(layer, get_forward_batch(), inputs, out)
