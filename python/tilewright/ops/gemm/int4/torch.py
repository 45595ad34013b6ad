"""W4A16 in PyTorch, for any device: the plain GEMM of the dequantised weights."""

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm import torch as plain
from tilewright.ops.gemm.calls import GemmCall
from tilewright.ops.gemm.int4 import layout
from tilewright.ops.gemm.int4.calls import Int4Call


@serves_every_call
def gemm(call: Int4Call) -> None:
    a = call.a if call.order is None else call.a[:, call.order]
    b = layout.dequantise(call.records, call.k, call.n, call.group, a.dtype)
    dense = GemmCall(
        a, b, None, call.out, None, None, call.bias, 1.0, 0.0, call.activation, False, None
    )
    plain.gemm(dense)(dense)
