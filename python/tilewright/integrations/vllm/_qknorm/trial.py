"""Runs a layer from its projection to its attention, either way, on a cache of our own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import ForwardContext, override_forward_context

from tilewright.integrations._patches import Patches
from tilewright.integrations._trial import Normal, altered, require_close
from tilewright.integrations.vllm._qknorm import fusion

_TOKENS, _BLOCKS, _BLOCK_SIZE = 20, 2, 16


class _Attention:
    """Writes the cache as vLLM's does, and returns the query."""

    def __init__(self, attn: Any, slots: Tensor) -> None:
        self.layer_name, self._attn, self._slots = attn.layer_name, attn, slots

    def __call__(self, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
        attn = self._attn
        if k is not None and v is not None:
            heads = (part.unflatten(1, (-1, attn.head_size)) for part in (k, v))
            attn.impl.do_kv_cache_update(attn, *heads, attn.kv_cache, self._slots)
        return q


@torch.no_grad()
def require_same_query_and_cache(layer: Any) -> None:
    rope = layer.rotary_emb
    shapes = [[_TOKENS], [3, _TOKENS]] if getattr(rope, "mrope_section", None) else [[_TOKENS]]
    for shape in shapes:
        generator = torch.Generator().manual_seed(0)
        positions = torch.randint(len(rope.cos_sin_cache), shape, generator=generator, device="cpu")
        (q, cache), (their_q, their_cache) = (
            _run(layer, forward, positions.to(rope.cos_sin_cache.device))
            for forward in (fusion.forward, type(layer).forward)
        )
        require_close("its query", q, their_q)
        require_close("its cache", cache, their_cache, rounded_to_fp8=cache.itemsize == 1)


def _run(layer: Any, forward: Callable[..., Tensor], positions: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a row for each token, and one for each slot."""
    attn, normal = (
        layer.attn,
        Normal(positions.device, get_current_vllm_config().model_config.dtype),
    )
    qkv = normal(_TOKENS, layer.q_size + 2 * layer.kv_size)
    slots = torch.arange(_TOKENS, device=qkv.device) * 7 % (_BLOCKS * _BLOCK_SIZE)
    shape = _BLOCKS, attn.num_kv_heads, _BLOCK_SIZE, 2 * attn.head_size
    cache = qkv.new_zeros(shape, dtype=attn.kv_cache_torch_dtype)
    twin = altered(layer, qkv_proj=_unchanged, attn=_Attention(attn, slots), o_proj=_unchanged)
    context = ForwardContext({attn.layer_name: attn}, None, {attn.layer_name: slots})
    with Patches() as patches, override_forward_context(context):
        patches.patch(attn, "kv_cache", cache)
        for weight in fusion.norm_weights(layer):
            if weight is not None:  # a dummy one would show nothing
                patches.callback(setattr, weight, "data", weight.data)
                weight.data = normal(*weight.shape, dtype=weight.dtype)
        q = forward(twin, positions, qkv)
    rows = cache.transpose(1, 2).flatten(0, 1)
    return q, rows.view(torch.float8_e4m3fn) if rows.itemsize == 1 else rows


def _unchanged(x: Tensor) -> tuple[Tensor, None]:
    return x, None
