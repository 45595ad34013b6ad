"""`moe_experts` in place of SGLang's Triton experts. It takes their weights as they lie."""

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner import triton, triton_utils
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.token_dispatcher.standard import (
    StandardCombineInput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import get_moe_runner_backend
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from tilewright import moe_experts
from tilewright.integrations._block_fp8 import BLOCK
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations._trial import Normal, Trials, require_close
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._report import report

_PART = "the fp8 experts"
_NOT_IN_BLOCKS = f"they are not in whole blocks of {BLOCK} x {BLOCK}"

# The fields that we heed, or that change nothing. Any other must keep its default.
_UNDERSTOOD = {
    *("w13_weight", "w2_weight", "w13_scale", "w2_scale", "use_fp8_w8a8"),
    *("block_shape", "w2_block_shape", "activation", "routed_scaling_factor", "inplace"),
    *("num_experts", "num_local_experts", "num_fused_shared_experts", "top_k", "params_dtype"),
    *("hidden_size", "intermediate_size_per_partition", "layer", "layer_id", "runner_backend"),
    *("routing_method_type", "gate_up_interleaved"),  # the last only for an activation with a clamp
}
_UNSET = {
    kind: {f.name: f.default for f in dataclasses.fields(kind) if f.name not in _UNDERSTOOD}
    for kind in (triton.TritonMoeQuantInfo, MoeRunnerConfig)
}

_TOKENS, _TOP_K, _EXPERTS, _HIDDEN, _INNER = 16, 2, 3, 4 * BLOCK, BLOCK
# Or SGLang would warn that it has no tuned tiles for the trial's layer.
_TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1}


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    trials = Trials(report)
    adapted = {getattr(layer, "base_layer", None) for layer in model.modules()}
    for layer in model.modules():
        weight = getattr(layer, "w13_weight", None)
        if weight is None or weight.dtype != torch.float8_e4m3fn:
            continue
        method: Any = layer.scheme or layer.quant_method
        why = "they have LoRA" if layer in adapted else _obstacle_to_layer(layer, method)
        if not why:
            config = method.runner.config
            kind = config.activation, config.routed_scaling_factor
            why = trials.obstacle(_PART, kind, partial(_try, config, weight.device))
        if not why:
            method.runner.fused_func = run
        yield _PART, why


def run(dispatch_output: Any, quant_info: Any, runner_config: Any) -> Any:
    """A model may change its settings between calls, so each is judged."""
    if _obstacle(quant_info, runner_config):
        return triton.fused_experts_none_to_triton(dispatch_output, quant_info, runner_config)
    x, (weights, ids, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    out, scale_x, weights = torch.empty_like(x), None, weights.float()
    if dispatch_output.hidden_states_pre_quant is not None:
        x, scale_x = (rows[: x.shape[0]] for rows in dispatch_output.hidden_states_pre_quant)
    if runner_config.routed_scaling_factor not in (None, 1.0):
        weights = weights * runner_config.routed_scaling_factor
    moe_experts(
        *(x, quant_info.w13_weight, quant_info.w2_weight, ids, weights),
        activation=runner_config.activation,
        scale_gate_up=quant_info.w13_scale,
        scale_down=quant_info.w2_scale,
        scale_x=scale_x,
        out=out,
        backend=_layers.BACKEND,
    )
    return StandardCombineInput(out)


def _obstacle_to_layer(layer: Any, method: Any) -> str | None:
    runner: Any = getattr(method, "runner", None)
    if why := _layers.obstacle(layer.w13_weight.device):
        return why
    if not get_moe_runner_backend().is_auto():
        return f"their runner is set to {get_moe_runner_backend().value}"
    if getattr(runner, "fused_func", None) is not triton.fused_experts_none_to_triton:
        return "they do not run on its Triton kernels, or tokens travel between ranks"
    if get_exec().comm.enable_symm_mem:
        return "their results go to symmetric memory"
    if not getattr(method, "weight_block_size", None):  # not all others can describe their weights
        return _NOT_IN_BLOCKS
    return _obstacle(method.get_triton_quant_info(layer), runner.config)


def _obstacle(weights: Any, config: Any) -> str | None:
    for settings in weights, config:
        for name, default in _UNSET[type(settings)].items():
            if getattr(settings, name) is not default:
                return f"they set {name}"
    blocks = *(weights.block_shape or [0]), *(weights.w2_block_shape or [])
    _, hidden, inner = weights.w2_weight.shape
    if not weights.use_fp8_w8a8 or set(blocks) != {BLOCK} or hidden % BLOCK or inner % BLOCK:
        return _NOT_IN_BLOCKS
    if config.activation not in ("silu", "gelu"):
        return f"their activation is {config.activation}"
    return None


def _try(config: Any, device: torch.device) -> None:
    """On a small layer with the model's settings. An id of -1 is another rank's expert."""
    theirs = triton.fused_experts_none_to_triton
    require_signature(theirs, named_parameters(run))
    normal = Normal(device, torch.float32)
    weights, ids = normal(_TOKENS, _EXPERTS + 1).topk(_TOP_K)
    x = normal(_TOKENS, _HIDDEN, dtype=config.params_dtype)
    tokens = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids.int() - 1, None))

    def blocks(n: int, k: int) -> tuple[Tensor, Tensor]:
        codes = normal(_EXPERTS, n, k).to(torch.float8_e4m3fn)
        return codes, normal(_EXPERTS, n // BLOCK, k // BLOCK).sigmoid() / 8

    (w13, w13_scale), (w2, w2_scale) = blocks(2 * _INNER, _HIDDEN), blocks(_HIDDEN, _INNER)
    experts = triton.TritonMoeQuantInfo(
        w13, w2, use_fp8_w8a8=True, w13_scale=w13_scale, w2_scale=w2_scale, block_shape=[BLOCK] * 2
    )
    sizes = {"num_experts": _EXPERTS + 1, "num_local_experts": _EXPERTS, "top_k": _TOP_K}
    config = dataclasses.replace(config, inplace=False, **sizes)
    with triton_utils.override_config(_TILES):
        results = [one(tokens, experts, config).hidden_states[None] for one in (run, theirs)]
    require_close("the result of its Triton experts", *results)
