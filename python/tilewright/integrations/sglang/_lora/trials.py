"""Runs one small step through SGLang's kernels and through ours. A difference is `Incompatible`.

A twin of the layer takes the step, with other adapters. They have its own sizes and dtype, since
SGLang reuses a compiled kernel for calls that differ in those.
"""

from copy import copy
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.lora import lora_moe_runners
from sglang.srt.lora.backend.chunked_backend import ChunkedSgmvLoRABackend
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from torch import Tensor

from tilewright import MoeLoraPlan
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._trial import Normal, altered, require_close
from tilewright.integrations.sglang._lora import experts, linear
from tilewright.integrations.sglang._lora.backend import Backend

# Ours must serve the trial on this back end. Nothing shows our others to beat SGLang's kernels.
KERNELS = "cuda"

_TOKEN_SLOTS, _SCALES = [2, 0, 1, 2], [0.0, 0.5, 2.0]
_TOKENS, _SLOTS = len(_TOKEN_SLOTS), len(_SCALES)
_EXPERTS, _TOP_K = 24, 2


def require_same_linear(layer: Any, form: linear.Form) -> None:
    a, b, calls = layer.lora_a, layer.lora_b, []
    normal = Normal(a.device, a.dtype)

    def forced(*arguments: Any) -> Tensor:
        calls.append(form)
        return form(*arguments, backend=KERNELS)

    twin = altered(layer, base_layer=_alone(layer.base_layer, form), tilewright_lora=forced)
    twin.set_lora_info(_like(a, normal), _like(b, normal))
    x = normal(_TOKENS, a.shape[-1])

    def outcome(kind: Any) -> Tensor:
        twin.lora_backend = _prepared(kind, b, serves_linear_layers=True)
        y: Tensor = type(layer).forward(twin, x)[0]
        return y

    what = f"{type(layer).__name__}.forward"
    require_close(what, outcome(Backend), outcome(ChunkedSgmvLoRABackend))
    if not calls:
        raise Incompatible(f"{what} bypasses its back end")


def require_same_experts(layer: Any) -> None:
    down_a, twin = layer.down_lora_a_weights, copy(layer)
    _require_sort(down_a)
    normal, rank = Normal(down_a.device, down_a.dtype), down_a.shape[2]
    routes, topk_ids = normal(_TOKENS, _EXPERTS, dtype=torch.float32).topk(_TOP_K)
    topk_ids = topk_ids.int()

    def draw(name: str) -> Tensor:
        own = getattr(layer, f"{name}_weights")
        is_shared = layer.experts_shared_outer_loras and own.shape[1] == 1
        return _like(own, normal, 1 if is_shared else _EXPERTS)

    a13, b13, a2, b2 = map(draw, ("gate_up_lora_a", "gate_up_lora_b", "down_lora_a", "down_lora_b"))
    for b in (b13, b2):  # SGLang's kernels rely on zeros past the true rank
        for slot, true_rank in enumerate(_ranks(rank)):
            b[slot, ..., true_rank:] = 0
    twin.set_lora_info(a13, b13, a2, b2)
    twin.lora_backend = _prepared(ChunkedSgmvLoRABackend, b2, is_moe_lora=True)
    info = replace(type(layer)._get_lora_info(twin), num_experts=_EXPERTS, has_active_lora=True)

    x, activated = normal(_TOKENS, a13.shape[-1]), normal(_TOKENS * _TOP_K, a2.shape[-1])
    ours = experts.hooks(info, topk_ids, KERNELS)
    theirs = lora_moe_runners.build_lora_hooks(x, info, topk_ids)
    for hook, rows, b in (("after_gate_up", x, b13), ("after_down", activated, b2)):
        outcomes = normal(_TOKENS, _TOP_K, b.shape[2]).repeat(2, 1, 1, 1)
        for hooks, y in zip((ours, theirs), outcomes, strict=True):
            getattr(hooks, hook)(rows, y, routes, topk_ids)
        require_close(hook, *outcomes)


def _require_sort(weights: Tensor) -> None:
    """The twin has too few slots and experts to show that we can sort for the layer's own."""
    plan = MoeLoraPlan(weights.shape[0], weights.shape[1], 1, 1, weights.device)
    first = weights.new_zeros(1, dtype=torch.int32)
    plan.update(first, first[None], backend=KERNELS)


def _ranks(largest: int) -> list[int]:
    return [0, largest, largest // 2]


def _like(weights: Tensor, normal: Normal, *experts: int) -> Tensor:
    return normal(_SLOTS, *experts, *weights.shape[-2:]) / weights.shape[-1] ** 0.5


def _prepared(kind: Any, b: Tensor, **settings: bool) -> Any:
    backend = kind(max_device_loras=_SLOTS, device=b.device, server_args=None)
    for name, value in settings.items():
        setattr(backend, name, value)
    step = SimpleNamespace(forward_mode=ForwardMode.DECODE, batch_size=_TOKENS)
    backend.prepare_lora_batch(step, _TOKEN_SLOTS, _ranks(b.shape[-1]), _SCALES, False)
    return backend


def _alone(base: Any, form: linear.Form) -> Any:
    """The layer without its collectives, and without its GEMM unless we replace that."""
    alone = altered(base, gather_output=False, reduce_results=False, input_is_parallel=True)
    if form is not linear.fused:
        width = sum(vars(base).get("output_partition_sizes", [base.output_size]))
        ones = SimpleNamespace(apply=lambda _, x, bias: x.new_ones(len(x), width))
        vars(alone).update(quant_method=ones)
    return alone
