"""GEMM in PyTorch, for any device. It ignores `config`."""

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._runtime.backend import serves_every_call
from tilewright._runtime.matmul import integer_matmul
from tilewright.ops.gemm import dtypes
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.calls import GemmCall, activation_of, has_block_scales


@serves_every_call
def gemm(call: GemmCall) -> None:
    dtype = dtypes.epilogue(call.out.dtype)
    number = float if dtype.is_floating_point else int
    result = _product(call).to(dtype).mul_(number(call.alpha))
    for scale in () if has_block_scales(call) else (call.scale_a, call.scale_b):
        if scale is not None:
            result.mul_(scale.reshape(()) if scale.numel() == 1 else scale)
    if call.c is not None:
        result.add_(call.c.to(dtype), alpha=number(call.beta))
    if call.bias is not None:
        result.add_(call.bias)
    if activation := activation_of(call):
        result = getattr(functional, activation)(result)
    call.out.copy_(_saturated(result, call.out.dtype))


def _saturated(result: Tensor, dtype: torch.dtype) -> Tensor:
    """torch's own casts to 8 bits wrap or overflow, and those to integers truncate."""
    if dtype in dtypes.INT8_DTYPES:
        return result.nan_to_num_(0).round_().clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    if dtype in dtypes.FP8_DTYPES:
        return result.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return result


def _product(call: GemmCall) -> Tensor:
    a, b = call.a, call.b
    acc = dtypes.accumulator(a.dtype, b.dtype)
    if acc == torch.int32:
        return integer_matmul(a, b, torch.int64)
    if not call.allow_tf32 and shortens_fp32(a.device):
        acc = torch.float64
    if call.scale_a is not None and call.scale_b is not None and has_block_scales(call):
        return block_scaled_product(a.to(acc), b.to(acc), call.scale_a, call.scale_b)
    return a.to(acc) @ b.to(acc)


def block_scaled_product(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    """Of operands that are already wide. As in the kernels, scales apply to sums."""
    total = a[..., :0] @ b[..., :0, :]
    for step, of_b in enumerate(scale_b.repeat_interleave(BLOCK, 1)[:, : b.shape[-1]]):
        ks = slice(step * BLOCK, (step + 1) * BLOCK)
        total.addcmul_(a[..., ks] @ b[..., ks, :], scale_a[:, step, None] * of_b)
    return total


def shortens_fp32(device: torch.device) -> bool:
    """Whether the process has told torch that it may multiply fp32 as tf32 or bf16."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")
