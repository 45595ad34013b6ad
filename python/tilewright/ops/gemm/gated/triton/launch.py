"""`gated_activation` in Triton: one launch, with no scratch memory."""

import triton

from tilewright._runtime.backend import Launch, do_nothing
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.gemm.gated.calls import GatedCall
from tilewright.ops.gemm.gated.triton.kernels import activate_tiles

_ROWS, _COLUMNS = 4, 256


def gated_activation(call: GatedCall) -> Launch[GatedCall]:
    require_triton(call.x.device)
    if not call.out.numel():
        return do_nothing
    rows, width = call.out.shape
    run = activate_tiles[grid(triton.cdiv(rows, _ROWS) * triton.cdiv(width, _COLUMNS), rows, width)]
    fixed = (
        *(rows, width, *call.x.stride(), *call.out.stride()),
        *(call.activation, _ROWS, _COLUMNS, have_aligned_rows(call.x, call.out)),
    )
    return on_device(call.x.device, lambda call: run(call.x, call.out, call.live_rows, *fixed))
