"""Compares our experts with vLLM's Triton ones, on a small layer that is like a model's."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import override_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.platforms import current_platform

from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.vllm._experts.kernels import Experts
from tilewright.integrations.vllm._experts.obstacles import BLOCK
from tilewright.integrations.vllm._report import report

_TOKENS, _TOP_K, _HIDDEN, _INNER = 16, 2, 4 * BLOCK, BLOCK
_EXPERTS, _EXPERT_MAP = 3, [2, -1, 0, 1]
# Or vLLM would warn that it has no tuned tiles for this layer.
_TILES = {
    "BLOCK_SIZE_M": 16,
    "BLOCK_SIZE_N": 64,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "SPLIT_K": 1,
}


def difference(config: Any, is_fp8: bool) -> str | None:
    with override_config(_TILES), torch.no_grad():
        return report.obstacle_to("the experts", lambda: _require_same(config, is_fp8))


def _require_same(config: Any, is_fp8: bool) -> None:
    require_signature(TritonExperts.apply, named_parameters(Experts.apply))
    ours, theirs = (_result(kind, config, is_fp8) for kind in (Experts, TritonExperts))
    require_close("the result of TritonExperts", ours[None], theirs[None])


def _result(kind: Any, config: Any, is_fp8: bool) -> Tensor:
    """By the steps of vLLM's modular kernel, which itself would enlarge the engine's workspace."""
    device = torch.empty(0, device=current_platform.device_type).device
    normal = Normal(device, config.in_dtype)
    x, logits = normal(_TOKENS, _HIDDEN), normal(_TOKENS, len(_EXPERT_MAP), dtype=torch.float32)
    weights, ids = logits.topk(_TOP_K)
    routing = weights, ids.int()
    mapping = len(_EXPERT_MAP), torch.tensor(_EXPERT_MAP, dtype=torch.int32, device=device)
    w1, w2 = normal(_EXPERTS, 2 * _INNER, _HIDDEN) / 16, normal(_EXPERTS, _HIDDEN, _INNER) / 16
    quantization = FusedMoEQuantConfig.make()
    if is_fp8:
        w1, w2 = (w.to(torch.float8_e4m3fn) for w in (w1, w2))
        scales = (w[:, ::BLOCK, ::BLOCK].float().mul(4).exp() for w in (w1, w2))
        options = dict(zip(("w1_scale", "w2_scale"), scales, strict=True))
        quantization = FusedMoEQuantConfig.make(w1.dtype, block_shape=[BLOCK, BLOCK], **options)

    experts, output = kind(config, quantization), torch.empty_like(x)
    x, scales, *_ = MoEPrepareAndFinalizeNoDPEPModular().prepare(
        x, *routing, *mapping, False, quantization, experts.expects_unquantized_inputs
    )
    sizes = _TOKENS, 2 * _INNER, _HIDDEN, _TOP_K, len(_EXPERT_MAP), _EXPERTS
    shapes = experts.workspace_shapes(*sizes, None, config.activation)
    operands = x, w1, w2, *routing, config.activation, *mapping, scales, None
    experts.apply(output, *operands, *map(output.new_zeros, shapes[:2]), None, False)
    return output
