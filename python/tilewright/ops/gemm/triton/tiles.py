"""How the Triton GEMM cuts a call into tiles, and K into parts.

M and the batch count matter only as rounded up to powers of two, which `warmup` relies on.
"""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from tilewright._runtime import modes
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.calls import GemmCall, config_of, has_block_scales, sizes_of

MAX_PARTS = 8  # unless a config asks for more
_BUSY_PROGRAMS = 128  # about one for each SM of a large GPU
_MIN_PART_K = 512
_MAX_SPLIT_ROWS = 128


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


def choose_tiling(call: GemmCall, *, vectors: bool) -> Tiling:
    """`vectors` is whether both operands load 16 bytes at a time.

    Tiles of other sizes use other tensor-core instructions, so batch invariance keeps to one. So do
    scalar loads, whose addresses would not fit the registers of a larger one.
    """
    batch, m, n, _ = _rounded_sizes(call)
    size = max(call.a.itemsize, call.b.itemsize)
    if size == 8 or (size == 4 and not call.allow_tf32):
        return Tiling(64, 64, 16, warps=4, stages=2)
    # ptxas before 13.3 may miscompile a pipelined wgmma whose left operand is in registers.
    pipelined = not _converts_a(call)
    if vectors and not modes.batch_invariant:
        if m <= 32:
            return Tiling(
                16, 64, BLOCK if has_block_scales(call) else 256 // size, warps=4, stages=4
            )
        if batch * (m // 128) * cdiv(n, 128) >= _BUSY_PROGRAMS:
            return Tiling(128, 128, 128 // size, warps=8, stages=4 if pipelined else 1)
    return Tiling(64, 64, min(128 // size, 64), warps=4, stages=3 if pipelined else 1)


def choose_parts(call: GemmCall, tiling: Tiling) -> int:
    """As many as a config says. Otherwise, where there are few rows, enough to fill the GPU."""
    batch, m, n, k = _rounded_sizes(call)
    if config := config_of(call):
        return max(min(config.split_k, cdiv(k, tiling.block_k)), 1)
    if modes.batch_invariant or m > _MAX_SPLIT_ROWS:
        return 1
    tiles = batch * cdiv(m, tiling.block_m) * cdiv(n, tiling.block_n)
    return max(min(2 * _BUSY_PROGRAMS // tiles, k // _MIN_PART_K, MAX_PARTS), 1)


def _rounded_sizes(call: GemmCall) -> tuple[int, int, int, int]:
    batch, m, n, k = sizes_of(call)
    return next_power_of_2(batch), next_power_of_2(m), n, k


def _converts_a(call: GemmCall) -> bool:
    a, b = call.a.dtype, call.b.dtype
    return a.itemsize == 1 and (b.itemsize == 2 or torch.uint8 in (a, b))
