"""The product of two scaled 8-bit matrices: ours, or vLLM's with so many rows that it wins.

It is one op, since a compiled model is traced once for every number of rows.
"""

import torch
from torch import Tensor
from vllm import _custom_ops

from tilewright import gemm
from tilewright.integrations.vllm._linear import judging

_library = torch.library.Library("tilewright_vllm", "DEF")
_library.define(
    "scaled_product(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, "
    "ScalarType dtype, int max_rows, bool deep_gemm) -> Tensor"
)


def _run(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    max_rows: int,
    deep_gemm: bool,
) -> Tensor:
    """Beyond `max_rows`, CUTLASS or DeepGEMM takes it. Only the former adds a bias."""
    if len(a) <= max_rows:
        backend = judging.BACKEND
        return gemm(
            a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=dtype, backend=backend
        )
    if not deep_gemm:
        out: Tensor = _custom_ops.cutlass_scaled_mm(a, b, scale_a, scale_b, dtype, bias)
        return out
    out = a.new_empty(len(a), b.shape[1], dtype=dtype)
    torch.ops.vllm.fp8_gemm_nt_op(a, scale_a, b.T, scale_b.T, out, False)
    return out


def _trace(a: Tensor, b: Tensor, *others: object) -> Tensor:
    *_, dtype, _, _ = others
    assert isinstance(dtype, torch.dtype)
    return a.new_empty(a.shape[0], b.shape[1], dtype=dtype)


_library.impl("scaled_product", _run, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright_vllm::scaled_product", _trace, lib=_library)
scaled_product = torch.ops.tilewright_vllm.scaled_product.default
