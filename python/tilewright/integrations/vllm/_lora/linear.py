"""Runs a plain linear layer and its LoRA as one call of `lora_linear`."""

from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.layers import linear

from tilewright._runtime import modes

DTYPES = {torch.bfloat16}  # in which the op has fused kernels
GEMMS = {"default_unquantized_gemm", "cuda_unquantized_gemm"}  # these call torch's `linear`
_PLAIN = (linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.RowParallelLinear)


def candidates(layers: Iterable[Any]) -> list[Any]:
    """There are none in batch-invariant mode, where the op fuses nothing and the GEMM is ours."""
    if modes.batch_invariant:
        return []
    dense = (layer for layer in layers if isinstance(layer, BaseLinearLayerWithLoRA))
    return [layer for layer in dense if _is_whole(layer) and _has_plain_base(layer)]


def fuse(layer: Any) -> None:
    layer.apply = MethodType(apply, layer)


def is_fused(layer: Any) -> bool:
    return getattr(vars(layer).get("apply"), "__func__", None) is apply


def apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = layer.base_layer.weight
    if x.dtype != weight.dtype:  # as under autocast
        y: Tensor = type(layer).apply(layer, x, bias)
        return y
    rows = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    y = layer.punica_wrapper.linear(rows, weight, layer.lora_a_stacked, layer.lora_b_stacked, bias)
    return y if x.ndim == 2 else y.view(*x.shape[:-1], y.shape[-1])


def _is_whole(layer: Any) -> bool:
    """Whether its LoRA is one call, on the layer's own stream."""
    is_unusual = layer.lora_config.fully_sharded_loras or layer._enable_aux_cuda_stream
    return not is_unusual and "apply" not in vars(layer)


def _has_plain_base(layer: Any) -> bool:
    base, a, b = layer.base_layer, layer.lora_a_stacked, layer.lora_b_stacked
    return (
        any(type(base).forward is kind.forward for kind in _PLAIN)
        and type(base.quant_method) is linear.UnquantizedLinearMethod
        and getattr(base.quant_method._gemm_impl, "__name__", None) in GEMMS
        and not getattr(base, "use_skinny_gemm", False)
        and not getattr(base.weight, "_vllm_is_uva_offloaded", False)
        and base.weight.shape == (sum(stack.shape[-2] for stack in b), a[0].shape[-1])
        and base.weight.is_contiguous()
        and not any(size % 8 for size in (a[0].shape[-1], *layer.output_slices))  # for tensor cores
        and base.weight.device == a[0].device
        and base.weight.dtype in DTYPES & {a[0].dtype}
    )
