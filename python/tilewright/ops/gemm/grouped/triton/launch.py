"""One launch with no scratch memory, and the same tile for every call."""

import triton

from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, on_device, require_triton
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows, most_chunks, writes_nothing
from tilewright.ops.gemm.grouped.triton.kernels import multiply_groups
from tilewright.ops.gemm.triton.launch import layout_by_tokens, layout_of, require_dtypes

_BLOCK_M = 64
_AXES = 2, 3, 1, 2, 2, 3, 1, 1, 1  # of each tensor of a call


def grouped_gemm(call: GroupedCall) -> Launch[GroupedCall]:
    device = call.a.device
    require_triton(device)
    require_dtypes(call.a, call.b)
    if writes_nothing(call):
        return do_nothing
    sizes = count_rows(call), *call.b.shape, len(call.a), len(call.out)
    programs = most_chunks(call, _BLOCK_M) * triton.cdiv(call.b.shape[2], BLOCK)
    multiply = multiply_groups[grid(programs, *sizes)]
    strides = [
        stride
        for tensor, axes in zip(call, _AXES, strict=True)
        for stride in ((0,) * axes if tensor is None else tensor.stride())
    ]
    layouts = layout_by_tokens(call.a), layout_of(call.b), layout_by_tokens(call.out)
    fixed = *sizes, *strides, *layouts, _BLOCK_M, BLOCK, BLOCK // call.a.itemsize

    def launch(call: GroupedCall) -> None:
        multiply(*call, *fixed, num_warps=4, num_stages=3, enable_fp_fusion=False)

    return on_device(device, launch)
