"""Runs one small step through vLLM's own code and through ours. A difference is `Incompatible`."""

import functools
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.config import LoRAConfig
from vllm.lora.layers import LoRAMapping

from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.vllm._lora import linear
from tilewright.integrations.vllm._lora.experts import Experts
from tilewright.integrations.vllm._lora.punica import PER_TOKEN, Weights

_ID_OF_SLOT = [7, None, 3, 9]
_TOKEN_IDS, _SAMPLE_IDS = (3, 3, 0, 7, 9, 9, 0, 3), (9, 0, 7)
_SLOTS, _TOKENS = len(_ID_OF_SLOT), len(_TOKEN_IDS)
_RANK, _K, _WIDTHS, _VOCABULARY = 16, 64, (32, 32), 100
_EXPERTS, _TOP_K = 32, 2


def require_same_dense(ours: type, theirs: type, device: torch.device) -> None:
    _compare(_dense_outcome(ours, device), _dense_outcome(theirs, device))


def require_same_linear(layer: Any) -> None:
    """On the layer's own base weights, with other adapters and another wrapper."""
    base, twin = layer.base_layer, object.__new__(type(layer))
    weight, bias = base.weight, None if base.skip_bias_add else base.bias
    layer.punica_wrapper.require_linear(weight, layer.lora_a_stacked, layer.lora_b_stacked)
    normal = Normal(weight.device, weight.dtype)
    a, b = _draw(normal, 1, weight.shape[1], tuple(layer.output_slices))
    wrapper = _map(_wrapper(type(layer.punica_wrapper), weight.device))
    vars(twin).update(vars(layer), punica_wrapper=wrapper, lora_a_stacked=a, lora_b_stacked=b)
    x = normal(_TOKENS, weight.shape[1])
    with torch.no_grad():
        ours, theirs = linear.apply(twin, x, bias), type(layer).apply(twin, x, bias)
    require_close(f"{type(layer).__name__}.apply", ours, theirs)


def require_same_experts(layer: Any) -> None:
    kind, device = type(layer.punica_wrapper), layer.adapter_enabled.device
    ranks = torch.full((2, _SLOTS), _RANK, dtype=torch.int32, device=device)
    punica, theirs = _wrapper(kind, device), _wrapper(kind.__bases__[-1], device)
    ours = Experts(punica, _EXPERTS, _TOP_K, 1, ranks)
    _map(punica)
    _compare(_experts_outcome(layer, ours), _experts_outcome(layer, _map(theirs)))


def _compare(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> None:
    for what, got in ours.items():
        require_close(what, got, theirs[what])


def _wrapper(kind: Any, device: torch.device) -> Any:
    config = LoRAConfig(max_lora_rank=_RANK, max_loras=_SLOTS, lora_dtype=torch.float16)
    return kind(_TOKENS, _TOKENS, device, lora_config=config)


def _map(wrapper: Any) -> Any:
    mapping = LoRAMapping(_TOKEN_IDS, _SAMPLE_IDS)
    wrapper.update_metadata(mapping, _ID_OF_SLOT, _SLOTS + 1, _VOCABULARY)
    return wrapper


def _draw(normal: Normal, experts: int, k: int, widths: tuple[int, ...]) -> tuple[Weights, Weights]:
    a = tuple(normal(_SLOTS, experts, _RANK, k) / k**0.5 for _ in widths)
    return a, tuple(normal(_SLOTS, experts, width, _RANK) / 2 for width in widths)


@functools.cache
def _weights(device: torch.device, *sizes: Any) -> tuple[Weights, Weights]:
    """They are never freed, since vLLM's kernels remember weights by their address."""
    return _draw(Normal(device, torch.float16), *sizes)


def _dense_outcome(kind: Any, device: torch.device) -> dict[str, Tensor]:
    """What each method that we replace leaves behind."""
    wrapper, samples = _map(_wrapper(kind, device)), len(_SAMPLE_IDS)
    normal, (a, b) = Normal(device, torch.float16), _weights(device, 1, _K, _WIDTHS)
    x = normal(_TOKENS, _K)
    hidden = x.new_zeros(len(a), _TOKENS, _RANK, dtype=torch.float32)
    applied, expanded = normal(2, _TOKENS, sum(_WIDTHS))
    embedded, logits = normal(_TOKENS, _WIDTHS[0]), normal(samples, _WIDTHS[0])
    wrapper.add_shrink(hidden, x, a, 0.5)
    wrapper.add_expand(expanded, hidden, b, _WIDTHS)
    wrapper.add_lora_linear(applied, x, a, b, 0.5, _WIDTHS)
    wrapper.add_lora_embedding(embedded, normal(_TOKENS, _RANK), b[0])
    wrapper.add_lora_logits(logits, x[:samples], a[0], b[0], 0.5)
    return {
        **{name: getattr(wrapper, name) for name in PER_TOKEN.values()},
        "indices_len": torch.tensor(wrapper.indices_len),
        "add_shrink": hidden,
        "add_expand": expanded,
        "add_lora_linear": applied,
        "add_lora_embedding": embedded,
        "add_lora_logits": logits,
    }


def _experts_outcome(layer: Any, wrapper: Any) -> dict[str, Tensor]:
    """Calls the wrapper through the two helpers that all of vLLM's kernels for experts use."""
    from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

    device, width = layer.adapter_enabled.device, _WIDTHS[0]
    up, down = _weights(device, _EXPERTS, _K, _WIDTHS), _weights(device, _EXPERTS, width, (_K,))
    context = replace(
        type(layer)._build_lora_context(layer),
        w13_lora_a_stacked=up[0],
        w13_lora_b_stacked=up[1],
        w2_lora_a_stacked=down[0],
        w2_lora_b_stacked=down[1],
        adapter_enabled=torch.tensor([1, 0, 1, 0, 0], dtype=torch.int32, device=device),
        max_loras=_SLOTS,
        top_k=_TOP_K,
        w13_num_slices=len(_WIDTHS),
        fully_sharded=False,
        local_num_experts=_EXPERTS,
        punica_wrapper=wrapper,
        enable_moe_shared_loras=False,
    )
    helpers, normal = LoRAExpertsMixin(), Normal(device, torch.float16)
    helpers.moe_config = SimpleNamespace(activation=None)
    routes, topk_ids = normal(_TOKENS, _EXPERTS, dtype=torch.float32).topk(_TOP_K)
    step = {"topk_weights": routes, "num_tokens": _TOKENS, "top_k_num": _TOP_K}
    step |= {"w1": normal(_EXPERTS, sum(_WIDTHS), _K), "w2": normal(_EXPERTS, _K, width)}
    x, activated = normal(_TOKENS, _K), normal(_TOKENS * _TOP_K, width)
    gate_up, out = normal(_TOKENS, _TOP_K, sum(_WIDTHS)), normal(_TOKENS, _TOP_K, _K)
    sort = helpers.apply_w13_lora(
        context, y=gate_up, x=x, topk_ids=topk_ids.int(), expert_map=None, **step
    )
    names = "sorted_token_ids_lora expert_ids_lora num_tokens_post_padded_lora token_lora_mapping"
    step |= zip(names.split(), sort, strict=True)
    helpers.apply_w2_lora(context, y=out, x=activated, **step)
    return {"add_lora_w13": gate_up, "add_lora_w2": out}
