"""For each family, what takes the place of the method that norms its q and k."""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.integrations.sglang._qknorm_rope.rotation import Rotation


def _split(layer: Any, qkv: Tensor) -> list[Tensor]:
    """With an output gate, each head of q is followed by its gate."""
    return list(qkv.split_with_sizes((qkv.shape[1] - 2 * layer.kv_size, *[layer.kv_size] * 2), 1))


def _qwen3(self: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Any:
    """SGLang reads the batch only to choose among its kernels."""
    q, k, v = _split(self, self.qkv_proj(hidden_states)[0])
    return *self.tilewright_rotation(positions, q, k), v


def _qwen3_moe(self: Any, qkv: Tensor, positions: Tensor, forward_batch: Any) -> Any:
    """Given the positions, `RadixAttention` calls our rotation, with its cache where it can."""
    return *_split(self, qkv), positions


def _qwen3_next(self: Any, positions: Tensor, qkv: Tensor) -> Any:
    (q, k, v), gate = _split(self, qkv), None
    if self.attn_output_gate:
        q, gate = q.unflatten(1, (self.num_heads, 2, self.head_dim)).unbind(2)
        q = q.flatten(1)
    return *self.tilewright_rotation(positions, q, k), v, gate


class Family(NamedTuple):
    method: str
    ours: Callable[..., Any]
    rotates_in_attention: bool = False

    def serve(self, layer: Any) -> None:
        layer.tilewright_rotation = Rotation(layer)
        setattr(layer, self.method, MethodType(self.ours, layer))
        if self.rotates_in_attention:
            vars(layer.attn)["rotary_emb"] = layer.tilewright_rotation


FAMILIES = {
    f"{kind}.{family.method}": family
    for kind, family in {
        "Qwen3Attention": Family("forward_prepare_native", _qwen3),
        "Qwen3MoeAttention": Family("apply_qk_norm_rope", _qwen3_moe, rotates_in_attention=True),
        "Qwen3HybridAttentionDecoderLayer": Family("forward_prepare_native", _qwen3_next),
    }.items()
}
# Ours works in place, so we would need a second launch to gather q from among its gates.
LEFT = {"Qwen3_5AttentionDecoderLayer.forward_prepare_cuda_fused": "it is one kernel there already"}
