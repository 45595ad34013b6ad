"""The layer's forward, and the op in it, which finds the cache and the slots at run time.

Unlike vLLM's own cache write, the op stays inside a piecewise CUDA graph. Both of its model runners
capture with the buffer of slots that they later fill, padding and all.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils import torch_utils
from vllm.utils.torch_utils import LayerNameType

import tilewright

OPTIONS = "tilewright_qknorm"  # the op's keywords, on the layer's `attn`


def forward(self: Any, positions: Tensor, hidden_states: Tensor, **others: Any) -> Any:
    if others:
        return type(self).forward(self, positions, hidden_states, **others)
    qkv, _ = self.qkv_proj(hidden_states)
    constants = *norm_weights(self), self.rotary_emb.cos_sin_cache
    name = torch_utils._encode_layer_name(self.attn.layer_name)  # so that layers share their code
    torch.ops.tilewright_vllm.rotate_and_store(qkv, *constants, positions, name)
    attended = self.attn(qkv[:, : self.q_size], None, None)  # with no keys, it writes no cache
    return self.o_proj(attended)[0]


def norm_weights(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    return (layer.q_norm.weight, layer.k_norm.weight) if hasattr(layer, "q_norm") else (None, None)


def _rotate_and_store(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos_sin_cache: Tensor,
    positions: Tensor,
    layer_name: LayerNameType,
) -> None:
    _, attn, cache, slots = get_attention_context(torch_utils._resolve_layer_name(layer_name))
    options = vars(attn)[OPTIONS]
    if positions.ndim == 1:  # text alone, whose three positions are one
        options = options | {"mrope_section": None, "mrope_interleaved": False}
    if slots is not None and len(slots) < len(qkv):  # attention reads no row of the padding
        qkv, positions = qkv[: len(slots)], positions[..., : len(slots)]
    heads = [attn.num_heads, attn.num_kv_heads, attn.num_kv_heads]
    q, k, v = qkv.unflatten(1, (-1, attn.head_size)).split(heads, dim=1)
    rotation = q_weight, k_weight, cos_sin_cache, positions
    if slots is None:  # a dummy run, before there is a cache
        tilewright.qknorm_rope(q, k, *rotation, **options)
        return
    if cache.itemsize == 1:
        cache = cache.view(torch.float8_e4m3fn)
        options = options | {"k_scale": attn._k_scale, "v_scale": attn._v_scale}
    k_cache, v_cache = cache.transpose(1, 2).split(attn.head_size, dim=3)
    tilewright.qknorm_rope_store(q, k, v, *rotation, k_cache, v_cache, slots, **options)


_library = torch.library.Library("tilewright_vllm", "FRAGMENT")
torch_utils.direct_register_custom_op(
    "rotate_and_store",
    _rotate_and_store,
    mutates_args=["qkv"],
    fake_impl=lambda *_: None,
    target_lib=_library,
    dispatch_key="CompositeExplicitAutograd",
)
