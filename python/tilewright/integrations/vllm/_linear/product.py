"""The products of layers: ours, or vLLM's for a number of rows at which it is faster.

Each is an op that the compiler cannot see into, since it traces a model once for all such numbers.
In batch-invariant mode all are ours, as a row's bits would change with the kernel.
"""

import torch
from torch import Tensor

from tilewright import gemm, quantize_fp8
from tilewright._runtime import modes
from tilewright.integrations._alignment import aligned
from tilewright.integrations._block_fp8 import beats_deep_gemm
from tilewright.integrations.vllm._linear import judging

# Measured on an H200, on Qwen3's projections, each between other kernels as in an engine.
_FP8_ROWS_AGAINST_CUTLASS = range(17, 449)


def multiply(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    backend = judging.BACKEND
    return gemm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=dtype, backend=backend)


def _unquantised(x: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """A view's layout may follow the batch, and `gemm` adds in another order off tensor cores."""
    return gemm(aligned(x), b, bias=bias, backend=judging.BACKEND)


def _by_channel(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    if modes.batch_invariant or a.dtype == torch.int8 or a.shape[0] in _FP8_ROWS_AGAINST_CUTLASS:
        return multiply(a, b, scale_a, scale_b, bias, dtype)
    y = _new_result(a, b, dtype)
    torch.ops._C.cutlass_scaled_mm(y, a, b, scale_a, scale_b, bias)
    return y


def _by_block(x: Tensor, b: Tensor, scale_b: Tensor, power_of_two: bool, deep_gemm: bool) -> Tensor:
    """Quantises `x`. One that is twice as wide as K holds a gate and an up, for SiLU."""
    activation = None if x.shape[1] == b.shape[0] else "silu"
    a, scale_a = quantize_fp8(
        x, power_of_two=power_of_two, activation=activation, backend=judging.BACKEND
    )
    if modes.batch_invariant or not deep_gemm or beats_deep_gemm(*a.shape):
        return multiply(a, b, scale_a, scale_b, None, x.dtype)
    y = _new_result(x, b, x.dtype)
    torch.ops.vllm.fp8_gemm_nt_op(a, scale_a, b.T, scale_b.T, y, power_of_two)
    return y


def _new_result(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)


_library = torch.library.Library("tilewright_vllm", "DEF")
for _run, _trace in (
    (_unquantised, lambda x, b, _: _new_result(x, b, x.dtype)),
    (_by_channel, lambda a, b, *others: _new_result(a, b, others[-1])),
    (_by_block, lambda x, b, *_: _new_result(x, b, x.dtype)),
):
    _name = _library.define(
        torch.library.infer_schema(_run, mutates_args=(), op_name=_run.__name__)
    )
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{_library.ns}::{_name}", _trace, lib=_library)

unquantised = torch.ops.tilewright_vllm._unquantised.default
by_channel = torch.ops.tilewright_vllm._by_channel.default
by_block = torch.ops.tilewright_vllm._by_block.default
