"""The arguments of `gemm_int4` as back ends get them, and which of them it accepts."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, Checker
from tilewright.ops.gemm import dtypes
from tilewright.ops.gemm.calls import ACTIVATIONS
from tilewright.ops.gemm.int4 import layout

OUT_DTYPES = (*HALF_DTYPES, torch.float32)


class Int4Call(NamedTuple):
    a: Tensor  # [M, K], in the dtype of the records' scales
    records: Tensor
    order: Tensor | None  # int32 [K]: the column of `a` that each packed row of weights meets
    out: Tensor
    bias: Tensor | None
    k: int  # of the weights, whose records are padded
    n: int
    group: int  # one of layout.GROUPS
    has_zeros: bool
    activation: int  # an index into ACTIVATIONS


def validate(check: Checker, call: Int4Call) -> None:
    k, n = call.k, call.n
    check.tensor("a", call.a, ["M", k], HALF_DTYPES)
    check.tensor("out", call.out, [call.a.shape[0], n], OUT_DTYPES, written=True)
    if call.group not in layout.GROUPS:
        check.wrong_value("group", f"one of {layout.GROUPS}", call.group)
    shape = layout.shape_of(k, n, call.group, call.has_zeros)
    check.tensor("b.records", call.records, shape, [torch.uint8])
    if call.order is not None:
        check.tensor("b.order", call.order, [k], [torch.int32])
    for name, packed in ("b.records", call.records), ("b.order", call.order):
        if packed is not None and not packed.is_contiguous():
            check.wrong_value(name, "contiguous", f"strides {list(packed.stride())}")
    if call.bias is not None:
        check.tensor(
            "bias", call.bias, [n], dtypes.biases(call.a.dtype, call.a.dtype, call.out.dtype)
        )
    check.integer("activation", call.activation, min=0, max=len(ACTIVATIONS) - 1)
