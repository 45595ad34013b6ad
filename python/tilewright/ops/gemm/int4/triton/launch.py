"""The Triton back end of W4A16: one launch, with no split of K and no scratch memory."""

import triton

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright._runtime.triton_support import (
    grid,
    have_aligned_rows,
    on_device,
    require_triton,
)
from tilewright.ops.gemm.int4 import layout
from tilewright.ops.gemm.int4.calls import Int4Call
from tilewright.ops.gemm.int4.triton import kernels
from tilewright.ops.gemm.triton.matrices import IN_VECTORS


def gemm(call: Int4Call) -> Launch[Int4Call]:
    require_triton(call.a.device)
    if not call.out.numel():
        return do_nothing
    if call.records.data_ptr() % 16:
        raise Declined("it needs records that start on 16 bytes")
    m, n, k = len(call.a), call.n, call.k
    block_m = 64 if modes.batch_invariant else 16 if m <= 32 else 64 if m <= 64 else 128
    multiply = kernels.multiply_int4[grid(triton.cdiv(m, block_m) * call.records.shape[1], m, n, k)]
    in_vectors = call.order is None and have_aligned_rows(call.a)
    fixed = (
        *(m, n, k, *call.a.stride(), *call.out.stride()),
        *((0, 0) if call.bias is None else (1, *call.bias.stride())),
        call.activation,
        *(IN_VECTORS * in_vectors, IN_VECTORS * have_aligned_rows(call.out)),
        *(layout.STEP // call.group, call.has_zeros, block_m),
    )

    def launch(call: Int4Call) -> None:
        bias = call.out if call.bias is None else call.bias  # None would be another variant
        multiply(call.a, call.records, call.order, call.out, bias, *fixed, num_stages=2)

    return on_device(call.a.device, launch)
