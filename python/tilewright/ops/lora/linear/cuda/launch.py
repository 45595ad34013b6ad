"""`lora_linear` on Hopper: a shrink and a GEMM that also expands, or `gemm` and `lora_apply`."""

from contextlib import suppress

import torch

from tilewright._runtime import modes
from tilewright._runtime.backend import DoesNotFit, Launch, in_vectors, require_hopper, tma_supports
from tilewright._runtime.binding import bind
from tilewright.ops.gemm.cuda import launch as gemm
from tilewright.ops.gemm.cuda import library
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.problem import describe
from tilewright.ops.lora.cuda import launch as lora
from tilewright.ops.lora.linear.calls import Linear, apply_of, gemm_of, in_turn
from tilewright.ops.lora.linear.cuda import config

_in_turn = in_turn(gemm.gemm, lora.lora_apply)


def lora_linear(call: Linear) -> Launch[Linear]:
    require_hopper(call.x.device)
    library.prebuilt()  # at every size, so that one trial tells a caller whether it is served
    work, problem = lora.work_of(apply_of(call)), describe(gemm_of(call))
    if _can_fuse(call) and (fused := config.choose(work, problem, Gpu.of(call.x.device))):
        with suppress(DoesNotFit):  # the two ops know how to make do with smaller clusters
            return bind_fused(call, fused)
    return _in_turn(call)


def bind_fused(call: Linear, fused: config.Fused) -> Launch[Linear]:
    plan = lora.plan_of(apply_of(call), fused.ahead)
    return bind("lora", fused.op, call, call.x.device, **plan, fused=fused)


def _can_fuse(call: Linear) -> bool:
    """fp16 would need an expand in tf32, and invariant mode one order of sums for all sizes."""
    operands = call.x, call.weight, call.out, *call.b
    return (
        call.x.dtype == torch.bfloat16
        and not modes.batch_invariant
        and lora.is_one_group(apply_of(call))
        and all(tensor.numel() and tma_supports(tensor) for tensor in operands)
        and in_vectors([*operands, *call.a], 8)
        and call.table.data_ptr() % 16 == 0
        and not any(b.shape[-2] % 8 for b in call.b)
        and max(call.weight.shape) <= lora.LONGEST_ROW
    )
