"""An attention layer whose two norms and rotation are one call of `qknorm_rope`."""

import sys
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations.transformers._forward import Forward, Notes, hooked, readable
from tilewright.qknorm_rope._validate import MAX_HEAD_DIM
from tilewright.qknorm_rope.api import qknorm_rope


class Attention(Forward):
    """Qwen3's. The projections, the cache and the attention itself stay transformers'."""

    _eps_name = "variance_epsilon"
    _weight_offset = 0.0

    def __init__(self, layer: Any, backend: str | None, notes: Notes) -> None:
        super().__init__(layer, backend, notes)
        modeling = sys.modules[type(layer).__module__]
        self._eager = modeling.eager_attention_forward
        self._implementations = modeling.ALL_ATTENTION_FUNCTIONS
        self._norm_type = getattr(modeling, type(layer).__name__.replace("Attention", "RMSNorm"))

    def obstacle(self, x: Tensor, *args: Any, **kwargs: Any) -> str | None:
        layer = self.layer
        q_norm, k_norm = norms = layer.q_norm, layer.k_norm
        if x.dtype not in HALF_DTYPES:
            return f"in {x.dtype}, as qknorm_rope takes bf16 and fp16"
        if layer.head_dim % 2 or layer.head_dim > MAX_HEAD_DIM:
            return f"with heads of {layer.head_dim}"
        if any(type(norm) is not self._norm_type or hooked(norm) for norm in norms):
            return "with a wrapped or hooked q_norm or k_norm"
        if getattr(q_norm, self._eps_name) != getattr(k_norm, self._eps_name):
            return "with different epsilons for q and k"
        if not readable((q_norm.weight, k_norm.weight), x):
            return "with offloaded, sharded or differently typed norms"
        if layer.q_proj._forward_hooks or layer.k_proj._forward_hooks:
            return "with a hook on q_proj or k_proj, whose outputs we would overwrite"
        return None

    def run(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        layer = self.layer
        q = layer.q_proj(x).unflatten(2, (-1, layer.head_dim))
        heads, weights = self._attend(q, x, *args, sliding_window=layer.sliding_window, **kwargs)
        return layer.o_proj(heads.flatten(2).contiguous()), weights

    def _attend(
        self,
        q: Tensor,
        x: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None,
        past_key_values: Any = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """Takes raw queries [B, T, heads, D], and returns the outputs in that shape."""
        layer = self.layer
        k, v = (f(x).unflatten(2, (-1, layer.head_dim)) for f in (layer.k_proj, layer.v_proj))
        q, k = self._rotated(q, k, *position_embeddings)
        q, k, v = (heads.transpose(1, 2) for heads in (q, k, v))
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, layer.layer_idx)
        attend = self._implementations.get_interface(layer.config._attn_implementation, self._eager)
        dropout = layer.attention_dropout if layer.training else 0.0
        options |= {"dropout": dropout, "scaling": layer.scaling}
        return attend(layer, q, k, v, attention_mask, **options)

    def _rotated(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """The table is the model's own angles for these tokens, so every kind of RoPE is served."""
        q_norm, k_norm = self.layer.q_norm, self.layer.k_norm
        batch, length = q.shape[:2]
        pairs = cos.shape[-1] // 2  # transformers repeats each angle
        table = torch.cat(
            [part[..., :pairs].expand(batch, length, pairs) for part in (cos, sin)], 2
        )
        q, k = q.flatten(0, 1), k.flatten(0, 1)
        qknorm_rope(
            q,
            k,
            q_norm.weight,
            k_norm.weight,
            table.flatten(0, 1),
            torch.arange(batch * length, device=q.device),
            is_neox=True,
            eps=getattr(q_norm, self._eps_name),
            weight_offset=self._weight_offset,
            round_norm=True,
            backend=self.backend,
        )
        return q.unflatten(0, (batch, length)), k.unflatten(0, (batch, length))


class GatedAttention(Attention):
    """Qwen3-Next's and Qwen3.5's, where a gate for its output lies after each query head."""

    _eps_name = "eps"
    _weight_offset = 1.0

    def run(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        layer = self.layer
        both = layer.q_proj(x).unflatten(2, (-1, 2, layer.head_dim))
        heads, weights = self._attend(both[..., 0, :], x, *args, **kwargs)
        return layer.o_proj((heads * both[..., 1, :].sigmoid()).flatten(2).contiguous()), weights
