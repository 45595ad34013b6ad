"""Chooses the attention layers whose norms, rotation and cache write we fuse."""

from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config

from tilewright.integrations._compatibility import Incompatible, named_parameters
from tilewright.integrations._trial import Trials
from tilewright.integrations.vllm._limits import (
    divided_context,
    has_own_kernel,
    not_16_bit,
    off_hopper,
)
from tilewright.integrations.vllm._report import report

PART, _ROPE_ALONE = "QK-norm + RoPE", "RoPE + the cache write"
# What each adds to its norms' weights. Qwen3-Next and Qwen3.5 have a fused kernel of vLLM's.
_WEIGHT_OFFSETS = {"Gemma3Attention": 1.0, "Qwen3Attention": 0.0, "Qwen3MoeAttention": 0.0}
_WITHOUT_NORMS = {"Gemma2Attention", "LlamaAttention", "MistralAttention", "Qwen2Attention"}
# A forward that names anything else may do what ours leaves out.
_PLAIN = {
    *("qkv_proj", "qk_norm", "q_norm", "k_norm", "rotary_emb", "attn", "o_proj"),
    *("q_size", "kv_size", "head_dim", "num_heads", "num_kv_heads"),
    *("split", "shape", "view", "flatten", "unflatten"),
}
# Mistral's names these too, in a branch that `_limit` rules out.
_QUERY_SCALING = {"do_llama_4_scaling", "_get_llama_4_attn_scale", "to", "dtype"}


def take_over(model: nn.Module) -> None:
    trials = Trials(report)
    for name, layer in model.named_modules():
        if part := _part(layer):
            why = _limit(layer) or _fuse(layer, part, trials)
            vars(layer)["tilewright_part"] = part, why
            if not why:
                report.fused.add(name)


def _part(layer: Any) -> str | None:
    kind = type(layer).__name__
    if hasattr(layer, "q_norm"):
        return PART if kind in _WEIGHT_OFFSETS else None
    if kind in _WITHOUT_NORMS and envs.VLLM_BATCH_INVARIANT:
        return _ROPE_ALONE if has_own_kernel(getattr(layer, "rotary_emb", None)) else None
    return None


def _limit(layer: Any) -> str | None:
    config, attn = get_current_vllm_config(), layer.attn
    if (table := getattr(layer.rotary_emb, "cos_sin_cache", None)) is None:
        return f"its RoPE is {type(layer.rotary_emb).__name__}"
    if why := off_hopper(table.device) or divided_context() or not_16_bit():
        return why
    if "forward" in vars(layer):
        return "something else has replaced its forward"
    if config.compilation_config.pass_config.enable_qk_norm_rope_fusion:
        return "you chose its own fusion"
    if getattr(layer, "do_llama_4_scaling", False):
        return "it scales its queries by their positions"
    if type(attn.impl).__name__ != "FlashAttentionImpl":
        return f"its attention is {type(attn.impl).__name__}"
    if attn.attn_type != "decoder" or attn.kv_sharing_target_layer_name:
        return "it writes no cache"
    if attn.kv_cache_dtype not in ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3"):
        return f"its cache is {attn.kv_cache_dtype}"
    if attn._k_scale.numel() > 1:
        return "its cache has a scale for each head"
    return None


def _fuse(layer: Any, part: str, trials: Trials) -> str | None:
    from tilewright.integrations.vllm._qknorm import fusion

    rope = layer.rotary_emb
    options = vars(layer.attn)[fusion.OPTIONS] = {
        "is_neox": rope.is_neox_style,
        "mrope_section": tuple(getattr(rope, "mrope_section", None) or ()) or None,
        "mrope_interleaved": getattr(rope, "mrope_interleaved", False),
    }
    if part == PART:
        options["eps"] = layer.q_norm.variance_epsilon
        options["weight_offset"] = _WEIGHT_OFFSETS[type(layer).__name__]
    kind = repr([type(layer), type(rope), layer.attn.kv_cache_dtype, options])
    if not (why := trials.obstacle(part, kind, partial(_try, layer))):
        layer.forward = MethodType(fusion.forward, layer)
    return why


def _try(layer: Any) -> None:
    from tilewright.integrations.vllm._qknorm.trial import require_same_query_and_cache

    if named_parameters(layer.forward) != ["positions", "hidden_states"]:
        raise Incompatible(f"its forward takes {', '.join(named_parameters(layer.forward))}")
    known = _PLAIN | _QUERY_SCALING if hasattr(layer, "do_llama_4_scaling") else _PLAIN
    if unknown := {*layer.forward.__code__.co_names} - known:
        raise Incompatible(f"its forward uses {', '.join(sorted(unknown))}, which we do not know")
    require_same_query_and_cache(layer)
