"""The arguments of `grouped_gemm` as back ends get them, in the registered op's order."""

from typing import NamedTuple

from torch import Tensor


class GroupedCall(NamedTuple):
    a: Tensor
    b: Tensor
    offsets: Tensor
    out: Tensor
    scale_a: Tensor | None
    scale_b: Tensor | None
    gather: Tensor | None
    scatter: Tensor | None
    weights: Tensor | None


def count_rows(call: GroupedCall) -> int:
    """Those that `offsets` cuts into groups."""
    return (call.a if call.gather is None else call.gather).shape[0]


def writes_nothing(call: GroupedCall) -> bool:
    return not (count_rows(call) and len(call.a) and len(call.b) and call.out.numel())


def most_chunks(call: GroupedCall, chunk_rows: int) -> int:
    """However the rows fall into groups, if no chunk may span two."""
    rows = count_rows(call)
    return min(rows, rows // chunk_rows + len(call.b))
