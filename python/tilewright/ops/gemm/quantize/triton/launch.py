"""`quantize_fp8` in Triton: one launch, with no scratch memory."""

import torch
import triton

from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.gemm.quantize.calls import QuantizeCall, count_groups, group_length
from tilewright.ops.gemm.quantize.triton.kernels import quantize_groups

_TILE_VALUES = 2048


def quantize(call: QuantizeCall) -> Launch[QuantizeCall]:
    require_triton(call.x.device)
    if not (count := count_groups(call)):
        return do_nothing
    width = call.group_size or _TILE_VALUES
    groups = _TILE_VALUES // width
    run = quantize_groups[grid(triton.cdiv(count, groups), count, call.x.shape[1])]
    copies, *steps = (
        (1, 0, 0) if call.scatter is None else (call.scatter.shape[1], *call.scatter.stride())
    )
    fixed = (
        *(len(call.x), len(call.codes), copies),
        *(call.scales.shape[1], group_length(call), int(call.power_of_two)),
        *(*call.x.stride(), *call.codes.stride(), *call.scales.stride(), *steps),
        *(call.activation, groups, width, have_aligned_rows(call.x, call.codes)),
    )

    def launch(call: QuantizeCall) -> None:
        run(call.x, call.codes.view(torch.uint8), call.scales, call.live_rows, call.scatter, *fixed)

    return on_device(call.x.device, launch)
