"""An attention layer's two norms and its RoPE, as one call."""

from typing import Any

from torch import Tensor

from tilewright import qknorm_rope, qknorm_rope_store
from tilewright.integrations.sglang import _layers

# For each norm that we know, what it adds to its weight.
WEIGHT_OFFSETS = {"RMSNorm": 0.0, "GemmaRMSNorm": 1.0}


class Rotation:
    """It has the interface of SGLang's `RotaryEmbedding`, and norms q and k first, in place."""

    def __init__(self, layer: Any) -> None:
        self._layer, rope, norm = layer, layer.rotary_emb, layer.q_norm
        self._options = {
            "is_neox": rope.is_neox_style,
            "eps": norm.variance_epsilon,
            "weight_offset": WEIGHT_OFFSETS[type(norm).__name__],
            "backend": _layers.BACKEND,
        }

    def can_fuse_kv_store(self, head_dim: int) -> Any:
        return self._layer.rotary_emb.can_fuse_kv_store(head_dim)

    def __call__(
        self, positions: Tensor, query: Tensor, key: Tensor, fused_set_kv_buffer_arg: Any = None
    ) -> tuple[Tensor, Tensor]:
        layer, store, options = self._layer, fused_set_kv_buffer_arg, self._options
        rope = layer.rotary_emb  # its table may grow or change its dtype
        if positions.dim() == 2:
            section, interleaved = tuple(rope.mrope_section), rope.mrope_interleaved
            options = options | {"mrope_section": section, "mrope_interleaved": interleaved}
        operands = layer.q_norm.weight, layer.k_norm.weight, rope.cos_sin_cache, positions
        q, k = self._heads(query), self._heads(key)
        if store is None:
            qknorm_rope(q, k, *operands, **options)
        else:
            k_cache, v_cache = (
                self._heads(rows)[None] for rows in (store.k_buffer, store.v_buffer)
            )
            v, slots = self._heads(store.value), store.cache_loc
            qknorm_rope_store(q, k, v, *operands, k_cache, v_cache, slots, **options)
        return query, key

    def _heads(self, rows: Tensor) -> Tensor:
        head_dim = self._layer.head_dim
        return rows.view(rows.shape[0], rows.shape[1] // head_dim, head_dim)
