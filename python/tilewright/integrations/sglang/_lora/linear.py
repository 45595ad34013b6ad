"""The two forms in which we serve a linear layer's LoRA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.distributed.utils import get_group_rank_size
from sglang.srt.layers.linear import RowParallelLinear
from sglang.srt.layers.quantization import unquant
from torch import Tensor

from tilewright import lora_apply, lora_linear
from tilewright._runtime import modes

Form = Callable[..., Tensor]

FUSED_DTYPE = torch.bfloat16  # in which `lora_linear` has fused kernels


def apart(
    layer: Any,
    x: Tensor,
    base_fn: Callable[[], Tensor],
    a: Tensor,
    b: Sequence[Tensor],
    batch: Any,
    backend: str | None = None,
) -> Tensor:
    """After SGLang's own GEMM."""
    y = base_fn()
    lora_apply(x, a, b, y, **_routing(batch), backend=backend)
    return y


def fused(
    layer: Any,
    x: Tensor,
    base_fn: Callable[[], Tensor],
    a: Tensor,
    b: Sequence[Tensor],
    batch: Any,
    backend: str | None = None,
) -> Tensor:
    """In one op with the GEMM that `base_fn` would run."""
    base = layer.base_layer
    return lora_linear(x, base.weight, a, b, bias=_bias(base), **_routing(batch), backend=backend)


def can_fuse(layer: Any) -> bool:
    """Not in batch-invariant mode, where the base model keeps SGLang's own bits."""
    base, a, b = layer.base_layer, layer.lora_a, layer.lora_b
    return (
        not modes.batch_invariant
        and type(base.quant_method) is unquant.UnquantizedLinearMethod
        and unquant.get_bf16_gemm_backend().value in ("auto", "torch")
        and base.weight.shape == (b.shape[1], a.shape[2])
        and base.weight.is_contiguous()
        and base.weight.device == a.device  # or else it is offloaded
        and base.weight.dtype == a.dtype == FUSED_DTYPE
    )


def _routing(batch: Any) -> dict[str, Any]:
    plan, scales, ranks = batch.tilewright_plan, batch.scalings, batch.lora_ranks
    return {"plan": plan, "scale": scales, "ranks": ranks, "packed": True}


def _bias(base: Any) -> Tensor | None:
    """Where the devices' results are summed, only the first adds it."""
    is_summand = isinstance(base, RowParallelLinear) and get_group_rank_size(base.tp_group)[0] > 0
    bias: Tensor | None = None if base.skip_bias_add or is_summand else base.bias
    return bias
