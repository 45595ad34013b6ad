"""GEMM in PyTorch, for any device. It ignores `config`."""

import torch
from torch import Tensor
from torch.nn import functional

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm import dtypes
from tilewright.ops.gemm.calls import GemmCall, activation_of

# Products of two bytes are under 2^16, so fp32 holds any sum of this many exactly.
_EXACT_RUN = 256


@serves_every_call
def gemm(call: GemmCall) -> None:
    dtype = dtypes.epilogue(call.out.dtype)
    number = float if dtype.is_floating_point else int
    result = _product(call).to(dtype).mul_(number(call.alpha))
    for scale in (call.scale_a, call.scale_b):
        if scale is not None:
            result.mul_(scale.reshape(()) if scale.numel() == 1 else scale)
    if call.c is not None:
        result.add_(call.c, alpha=number(call.beta))
    if call.bias is not None:
        result.add_(call.bias)
    if activation := activation_of(call):
        result = getattr(functional, activation)(result)
    call.out.copy_(result)


def _product(call: GemmCall) -> Tensor:
    a, b = call.a, call.b
    sums = dtypes.accumulator(a.dtype, b.dtype)
    if sums == torch.int32:
        return _integer_product(a, b)
    if not call.allow_tf32 and _shortens_fp32(a.device):
        return a.double() @ b.double()
    return a.to(sums) @ b.to(sums)


def _integer_product(a: Tensor, b: Tensor) -> Tensor:
    """Few devices multiply integer matrices, or fp64 ones. A byte is exact even as tf32 or bf16."""
    runs = zip(a.split(_EXACT_RUN, -1), b.split(_EXACT_RUN, -2), strict=True)
    products = ((left.float() @ right.float()).long() for left, right in runs)
    return sum(products, start=next(products))


def _shortens_fp32(device: torch.device) -> bool:
    """Whether the process has told torch that it may multiply fp32 as tf32 or bf16."""
    library = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device.type)
    return library is not None and library.matmul.fp32_precision in ("tf32", "bf16")
