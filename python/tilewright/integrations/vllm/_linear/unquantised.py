"""Takes over the products of bf16 and fp16 layers and of the LM head, in batch-invariant mode.

There vLLM gives up cuBLAS for a Triton kernel. A layer with LoRA reaches its base through the same
method, and the weight is read from the layer in every call, so reloading needs nothing of us.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform

from tilewright.integrations._alignment import is_aligned
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._trial import Normal, altered
from tilewright.integrations.vllm._linear import judging, product

_LAYER, _HEAD = judging.Format("unquantised products"), judging.Format("the LM head")
_METHODS = (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
_TRIED_SHAPE = 136, 256  # [N, K]. A head's own logits would take gigabytes


def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    y: Tensor = product.unquantised(x.reshape(-1, x.shape[-1]), layer.weight.T, bias)
    return y.view(*x.shape[:-1], y.shape[1])


def take_over(model: nn.Module) -> None:
    for format, layers in (_LAYER, _all(model, LinearBase)), (_HEAD, _heads(model)):
        for layer in layers:
            method = layer.quant_method
            if isinstance(method, _METHODS) and judging.admits(
                layer, format, _limit(layer, format), type(method), partial(_try, layer)
            ):
                layer.quant_method = altered(method, apply=apply)


def _all(model: nn.Module, kind: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]


def _heads(model: nn.Module) -> list[Any]:
    """A model with tied weights may use its embedding as one."""
    if not _all(model, LogitsProcessor):
        return []
    return _all(model, ParallelLMHead) or _all(model, VocabParallelEmbedding)[:1]


def _limit(layer: Any, format: judging.Format) -> str | None:
    config, method, weight = (
        get_current_vllm_config().model_config,
        layer.quant_method,
        layer.weight,
    )
    if getattr(method.apply, "__func__", None) not in [kind.apply for kind in _METHODS]:
        return f"its {type(method).__name__} has a product of its own"
    if weight.dtype != config.dtype or weight.dtype not in (torch.bfloat16, torch.float16):
        return f"the weights are {weight.dtype}"
    if format is _HEAD and config.head_dtype != config.dtype:
        return f"its logits are {config.head_dtype}"
    is_mapped = getattr(weight, "_vllm_is_uva_offloaded", False)
    if is_mapped or weight.device.type != current_platform.device_type:
        return "the weights are offloaded"
    if weight.dim() != 2 or not is_aligned(weight):
        return "the weights' rows do not lie on 16 bytes"
    return None


def _try(layer: Any) -> None:
    method, weight = layer.quant_method, layer.weight
    require_signature(method.apply, named_parameters(apply))
    twin = altered(layer, weight=Normal(weight.device, weight.dtype)(*_TRIED_SHAPE) / 16)
    ours, theirs = partial(apply, twin), partial(method.apply, twin)
    judging.require_same(method, ours, theirs, _TRIED_SHAPE[::-1], weight.device)
