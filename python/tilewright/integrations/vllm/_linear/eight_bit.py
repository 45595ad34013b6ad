"""Takes over the products of fp8 and int8 layers, once the model is loaded.

The weights stay as vLLM laid them out. With a scale for each token or tensor, vLLM still quantises
the activations, as its compiler fuses that with the norm before. Its kernels for blocks are slower
than ours, even fused.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import asdict
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import _custom_ops, envs

from tilewright.integrations._block_fp8 import BLOCK
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations.vllm._linear import judging, product
from tilewright.integrations.vllm._linear.judging import Format

BLOCK_FP8 = Format("block-scaled fp8 products", "fp8_block_w8a8")


def apply_block_scaled_mm(self: Any, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
    if A.dtype == B.dtype:  # from vLLM 0.36 on, a model may quantise ahead
        return product.multiply(A, B.T, As, Bs.T, None, self.config.out_dtype)
    theirs = getattr(self, "fallback", self)  # for all but the fewest rows
    is_deep_gemm = hasattr(theirs, "use_deep_gemm_e8m0")
    y: Tensor = product.by_block(A, B.T, Bs.T, theirs.quant_fp8.use_ue8m0, is_deep_gemm)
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
    return _multiply_by_channel(A, B, As, Bs, bias, out_dtype).view(output_shape)


def apply_weights(self: Any, layer: nn.Module, x: Any, bias: Tensor | None = None) -> Tensor:
    """For int8. From vLLM 0.36 on, `x` may come quantised."""
    weight, weight_scale, static_scale, *_ = self._get_layer_params(layer)
    if isinstance(x, Tensor):
        codes, scale, _ = _custom_ops.scaled_int8_quant(x.contiguous(), static_scale)
        shape, dtype = x.shape, x.dtype
    else:
        codes, scale, shape, dtype = x.data, x.scale, x.orig_shape, x.orig_dtype
    rows = codes.view(-1, shape[-1])
    y = _multiply_by_channel(rows, weight, scale, weight_scale, bias, dtype)
    return y.view(*shape[:-1], weight.shape[1])


def _multiply_by_channel(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Either scale may also be one value."""
    y: Tensor = product.by_channel(a, b, scale_a.view(-1, 1), scale_b.view(1, -1), bias, dtype)
    return y


class _Family(NamedTuple):
    format: Format
    kernels: set[str]  # those that vLLM prefers on Hopper, by their names in each release
    method: Callable[..., Tensor]  # it replaces the one of its name


_BLOCKS = _Family(
    BLOCK_FP8,
    {
        *("FlashInferFp8DeepGEMMDynamicBlockScaledKernel", "DeepGemmFp8BlockScaledMMKernel"),
        *("FlashInferFp8DeepGemmDynamicBlockLinearKernel", "DeepGemmFp8BlockLinearKernel"),
        *("CutlassFp8BlockScaledMMKernel", "CutlassFp8BlockLinearKernel"),
    },
    apply_block_scaled_mm,
)
_FP8 = _Family(
    Format("fp8 products", "fp8_w8a8"),
    {"CutlassFP8ScaledMMLinearKernel", "CutlassFp8LinearKernel"},
    apply_scaled_mm,
)
_INT8 = _Family(
    Format("int8 products", "int8_w8a8"),
    {"CutlassInt8ScaledMMLinearKernel", "CutlassInt8LinearKernel"},
    apply_weights,
)


def take_over(model: nn.Module) -> None:
    for layer in model.modules():
        kernel = judging.kernel_of(layer)
        for family in _BLOCKS, _FP8, _INT8:
            if type(kernel).__name__ in family.kernels and _admits(family, kernel, layer):
                _replace(family, kernel)


def _replace(family: _Family, kernel: Any) -> Any:
    setattr(kernel, family.method.__name__, MethodType(family.method, kernel))
    if family is _BLOCKS:
        kernel.apply_input_quant = False
    return kernel


def _admits(family: _Family, kernel: Any, layer: Any) -> bool:
    weight = layer.weight.mT if family is _BLOCKS else layer.weight
    kind = [value for name, value in asdict(kernel.config).items() if name != "weight_shape"]
    trial = partial(_try, family, kernel, layer, weight)
    limit = _limit(family, kernel.config, weight)
    return judging.admits(kernel, family.format, limit, kind, trial)


def _limit(family: _Family, config: Any, weight: Tensor) -> str | None:
    """What keeps a layer with this weight, [K, N], from our fast kernels."""
    if family is _INT8 and not config.input_symmetric:
        return "the activations have zero points"
    if family is _BLOCKS and config.weight_quant_key.scale.group_shape != (BLOCK, BLOCK):
        return f"the blocks are not {BLOCK} x {BLOCK}"
    if family is _FP8 and envs.VLLM_BATCH_INVARIANT:
        scale = config.activation_quant_key.scale
        if scale.group_shape.is_per_tensor() and not scale.static:
            return "the activations' one scale follows the batch"
    if weight.dim() != 2:
        return "the weights are a batch of matrices"
    (k, n), step = weight.shape, BLOCK if family is _BLOCKS else 16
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
    our_apply, their_apply = (partial(one.apply_weights, layer) for one in (ours, theirs))
    judging.require_same(kernel, our_apply, their_apply, weight.shape, weight.device)
