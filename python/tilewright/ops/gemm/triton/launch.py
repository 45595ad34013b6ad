"""The Triton back end of GEMM: one launch, or two with K split. Of `config` it reads `split_k`.

The only scratch memory is that of a split: the partial sums of each part.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright._runtime.triton_support import (
    grid,
    have_aligned_rows,
    on_device,
    require_e4m3,
    require_triton,
)
from tilewright.ops.gemm import dtypes
from tilewright.ops.gemm.calls import (
    GemmCall,
    has_block_scales,
    matrix_strides,
    scale_strides,
    sizes_of,
)
from tilewright.ops.gemm.triton import kernels
from tilewright.ops.gemm.triton.matrices import BY_COLUMNS, IN_VECTORS
from tilewright.ops.gemm.triton.tiles import choose_parts, choose_tiling

_MAX_SIZE = 2**31 - 2**10  # the kernels round sizes up in 32 bits
_ACCUMULATORS = {torch.float32: tl.float32, torch.float64: tl.float64, torch.int32: tl.int32}
_ADDED_TILE = (4, 128)

# A fused multiply-add in one variant's epilogue and not in another's would give a row other bits.
_UNFUSED = {"enable_fp_fusion": False}


def gemm(call: GemmCall) -> Launch[GemmCall]:
    _require_served(call)
    if call.out.numel() == 0:
        return do_nothing
    batch, m, n, k = sizes_of(call)
    device, acc = call.out.device, dtypes.accumulator(call.a.dtype, call.b.dtype)
    layouts = layout_by_tokens(call.a), layout_of(call.b)
    tiling = choose_tiling(call, vectors=all(layout & IN_VECTORS for layout in layouts))
    parts = choose_parts(call, tiling)
    tile = tiling.block_m, tiling.block_n
    multiply = kernels.multiply[_grid(batch * parts, m, n, tile)]
    tf32 = call.allow_tf32 and call.a.dtype == torch.float32
    strides = *matrix_strides(call.a), *matrix_strides(call.b), *_step_strides(call)
    blocks = has_block_scales(call)
    mainloop = (
        parts,
        k,
        *strides,
        *layouts,
        *tile,
        tiling.block_k,
        _ACCUMULATORS[acc],
        tf32,
        blocks,
    )
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages, **_UNFUSED}
    epilogue = _Epilogue(call)

    if parts == 1:

        def launch(call: GemmCall) -> None:
            multiply(call.a, call.b, *epilogue.arguments(call), *mainloop, **options)

        return on_device(device, launch)

    shape = (batch * parts, m, n)
    plain = _Epilogue(_bare(call, torch.empty(shape, dtype=acc, device="meta"), blocks))
    add_parts = kernels.add_parts[_grid(batch, m, n, _ADDED_TILE)]

    def launch_in_parts(call: GemmCall) -> None:
        partials = torch.empty(shape, dtype=acc, device=device)
        multiply(
            call.a, call.b, *plain.arguments(_bare(call, partials, blocks)), *mainloop, **options
        )
        add_parts(
            partials, *epilogue.arguments(call), parts, plain.layout, *_ADDED_TILE, **_UNFUSED
        )

    return on_device(device, launch_in_parts)


class _Epilogue:
    """Both kernels' arguments from `out` to `OUT_LAYOUT`, for the calls of one signature."""

    def __init__(self, call: GemmCall) -> None:
        self.layout = layout_by_tokens(call.out)
        if call.c is not None and not have_aligned_rows(call.c):
            self.layout &= ~IN_VECTORS
        scale_a_row, scale_b_column = scale_strides(call)
        scales = not has_block_scales(call)
        self._fixed = (
            *call.out.shape[-2:],
            *matrix_strides(call.out),
            *((0, 0, 0, 0) if call.c is None else (1, *matrix_strides(call.c))),
            *(int(scales and call.scale_a is not None), scale_a_row),
            *(int(scales and call.scale_b is not None), scale_b_column),
            *((0, 0) if call.bias is None else (1, *call.bias.stride())),
            call.activation,
            self.layout,
        )
        self._no_scale = call.a.new_empty(0, dtype=torch.float32)

    def arguments(self, call: GemmCall) -> tuple[Any, ...]:
        """What is absent has a stand-in of its usual dtype, as None would be another variant."""
        return (
            call.out,
            call.out if call.c is None else call.c,
            self._no_scale if call.scale_a is None else call.scale_a,
            self._no_scale if call.scale_b is None else call.scale_b,
            call.out if call.bias is None else call.bias,
            float(call.alpha),
            float(call.beta),
            *self._fixed,
        )


def _bare(call: GemmCall, out: Tensor, keeps_scales: bool) -> GemmCall:
    """The product alone, into `out`."""
    scales = (call.scale_a, call.scale_b) if keeps_scales else (None, None)
    return GemmCall(call.a, call.b, None, out, *scales, None, 1.0, 0.0, 0, False, None)


def _step_strides(call: GemmCall) -> tuple[int, int]:
    """Of block scales, along K."""
    if call.scale_a is None or call.scale_b is None or not has_block_scales(call):
        return 0, 0
    return call.scale_a.stride(1), call.scale_b.stride(0)


def _require_served(call: GemmCall) -> None:
    device = call.out.device
    require_triton(device)
    if (size := max(sizes_of(call))) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {size}")
    dtypes.require_no_overflow(call.a, call.b)
    require_dtypes(call.a, call.b)


def require_dtypes(a: Tensor, b: Tensor) -> None:
    if torch.float8_e4m3fn in (a.dtype, b.dtype):
        require_e4m3(a.device)


def _grid(matrices: int, m: int, n: int, tile: tuple[int, int]) -> tuple[int]:
    return grid(matrices * triton.cdiv(m, tile[0]) * triton.cdiv(n, tile[1]))


def layout_of(matrix: Tensor) -> int:
    if have_aligned_rows(matrix):
        return IN_VECTORS
    if have_aligned_rows(matrix.mT):
        return BY_COLUMNS | IN_VECTORS
    return BY_COLUMNS if 0 < matrix.stride(-2) < matrix.stride(-1) else 0


def layout_by_tokens(matrix: Tensor) -> int:
    """No vectors along M: whether they fit would make the variant depend on the exact count."""
    layout = layout_of(matrix)
    return BY_COLUMNS if layout & BY_COLUMNS else layout
