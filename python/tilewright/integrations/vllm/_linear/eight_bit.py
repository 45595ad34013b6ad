"""Takes over the products of fp8 and int8 layers, once the model is loaded.

The weights stay as vLLM laid them out, and so does its quantising of the activations, which its
compiler fuses with the norm or the activation before.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import asdict
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import _custom_ops
from vllm.config import get_current_vllm_config

from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._linear.judging import Format
from tilewright.integrations.vllm._linear.product import scaled_product
from tilewright.integrations.vllm._trial import Normal

_BLOCK = 128
# vLLM's kernels are faster beyond these.
BLOCK_ROWS, FP8_ROWS, INT8_ROWS = 256, 256, 256


def apply_block_scaled_mm(self: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    large = self
    if not self.apply_input_quant:  # FlashInfer's kernel quantises by itself
        large = self.fallback
        A, As = large.quant_fp8(A)
    dtype, deep_gemm = self.config.out_dtype, hasattr(large, "use_deep_gemm_e8m0")
    y: Tensor = scaled_product(A, B.T, As, Bs.T, None, dtype, BLOCK_ROWS, deep_gemm)
    return y


def apply_scaled_mm(
    self: Any,
    *,
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype,
    As: Tensor,
    Bs: Tensor,
    bias: Tensor | None,
    output_shape: list[int],
) -> Tensor:
    return _by_channel(A, B, As, Bs, bias, out_dtype, FP8_ROWS).view(output_shape)


def apply_weights(self: Any, layer: nn.Module, x: Any, bias: Tensor | None = None) -> Tensor:
    """For int8. From vLLM 0.36 on, `x` may come quantised."""
    weight, weight_scale, static_scale, *_ = self._get_layer_params(layer)
    if isinstance(x, Tensor):
        codes, scale, _ = _custom_ops.scaled_int8_quant(x.contiguous(), static_scale)
        shape, dtype = x.shape, x.dtype
    else:
        codes, scale, shape, dtype = x.data, x.scale, x.orig_shape, x.orig_dtype
    rows = codes.view(-1, shape[-1])
    y = _by_channel(rows, weight, scale, weight_scale, bias, dtype, INT8_ROWS)
    return y.view(*shape[:-1], weight.shape[1])


def _by_channel(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    max_rows: int,
) -> Tensor:
    """Either scale may also be one value."""
    scales = scale_a.view(-1, 1), scale_b.view(1, -1)
    y: Tensor = scaled_product(a, b, *scales, bias, dtype, max_rows, False)
    return y


class _Family(NamedTuple):
    format: Format
    kernels: set[str]  # those that vLLM prefers on Hopper, by their names in each release
    method: Callable[..., Tensor]  # it replaces the one of its name


_BLOCK_FP8 = _Family(
    Format(f"block-scaled fp8 products of up to {BLOCK_ROWS} rows", "fp8_block_w8a8"),
    {
        *("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", "DeepGemmFp8BlockScaledMMKernel"),
        *("FlashInferFp8DeepGemmDynamicBlockLinearKernel", "DeepGemmFp8BlockLinearKernel"),
        *("CutlassFp8BlockScaledMMKernel", "CutlassFp8BlockLinearKernel"),
    },
    apply_block_scaled_mm,
)
_FP8 = _Family(
    Format(f"fp8 products of up to {FP8_ROWS} rows", "fp8_w8a8"),
    {"CutlassFP8ScaledMMLinearKernel", "CutlassFp8LinearKernel"},
    apply_scaled_mm,
)
_INT8 = _Family(
    Format(f"int8 products of up to {INT8_ROWS} rows", "int8_w8a8"),
    {"CutlassInt8ScaledMMLinearKernel", "CutlassInt8LinearKernel"},
    apply_weights,
)


def take_over(model: nn.Module) -> None:
    for layer in model.modules():
        kernel = judging.kernel_of(layer)
        for family in _BLOCK_FP8, _FP8, _INT8:
            if type(kernel).__name__ in family.kernels and _admits(family, kernel, layer):
                _replace(family, kernel)


def _replace(family: _Family, kernel: Any) -> Any:
    setattr(kernel, family.method.__name__, MethodType(family.method, kernel))
    return kernel


def _admits(family: _Family, kernel: Any, layer: Any) -> bool:
    weight = layer.weight.mT if family is _BLOCK_FP8 else layer.weight
    kind = [value for name, value in asdict(kernel.config).items() if name != "weight_shape"]
    trial = partial(_try, family, kernel, layer, weight)
    limit = _limit(family, kernel.config, weight)
    return judging.admits(kernel, family.format, limit, repr(kind), trial)


def _limit(family: _Family, config: Any, weight: Tensor) -> str | None:
    """What keeps a layer with this weight, [K, N], from our fast kernels."""
    if family is _INT8 and not config.input_symmetric:
        return "the activations have zero points"
    if family is _BLOCK_FP8 and config.weight_quant_key.scale.group_shape != (_BLOCK, _BLOCK):
        return f"the blocks are not {_BLOCK} x {_BLOCK}"
    if weight.dim() != 2:
        return "the weights are a batch of matrices"
    (k, n), step = weight.shape, _BLOCK if family is _BLOCK_FP8 else 16
    is_padded = family is _FP8 and (n, k) != tuple(config.weight_shape)
    if k % step or n % 16 or is_padded:
        return f"K is no multiple of {step}, or N none of 16"
    return None


def _try(family: _Family, kernel: Any, layer: nn.Module, weight: Tensor) -> None:
    require_signature(
        getattr(type(kernel), family.method.__name__), named_parameters(family.method)
    )
    theirs = copy(kernel)
    if family is _FP8:  # or else Inductor would compile it for this one call
        theirs.quant_fp8 = kernel.quant_fp8.forward_native
    ours = _replace(family, copy(theirs))
    normal = Normal(weight.device, get_current_vllm_config().model_config.dtype)
    applies = (partial(one.apply_weights, layer) for one in (ours, theirs))
    judging.require_same(kernel, *applies, weight.shape, normal)
