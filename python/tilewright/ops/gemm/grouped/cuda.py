"""The grouped GEMM on Hopper: csrc/gemm/cuda/grouped."""

from tilewright._runtime import binding
from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tma_supports,
)
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows, writes_nothing

_MAX_SIZE = 2**30
_MAX_ROW_BYTES = 2**32 - 1
_MAX_TILE_ROWS = {2: 256, 1: 160}  # by the bytes of an operand's value
X = {}


def grouped_gemm(call: GroupedCall) -> Launch[GroupedCall]:
    require_hopper(call.a.device)
    if writes_nothing(call):
        return do_nothing
    _require_served(call)
    rows, groups = count_rows(call), len(call.b)
    tile_rows = min(_MAX_TILE_ROWS[call.a.itemsize], 32 * (1 + rows // (4 * groups)))
    plan = dict(tile_rows=tile_rows, deals_on_demand=rows >= 32 * groups, copies_a=rows < 32 * groups, promote=2 if rows < 8 * groups else 3, evict=1, stages=6, variant=0) | X
    plan["copies_a"] |= call.gather is not None
    plan["tile_rows"] = min(plan["tile_rows"], _MAX_TILE_ROWS[call.a.itemsize])
    return binding.bind("gemm", "grouped_gemm", call, call.a.device, rows=rows, **plan)


def _require_served(call: GroupedCall) -> None:
    if (size := max(count_rows(call), len(call.a), len(call.out), *call.b.shape)) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {size}")
    if not call.a.shape[1]:
        raise Declined("it needs a K above 0")
    for name, x in ("a", call.a), ("b.mT", call.b.mT), ("out", call.out):
        if not in_vectors([x], 16 // x.itemsize):
            raise Declined(f"it needs contiguous rows of {name} that start and end on 16 bytes")
        if not tma_supports(x) or x.stride(-2) * x.itemsize > _MAX_ROW_BYTES:
            raise Declined(f"it takes no stride of 0 in {name}, and no rows that lie 4 GiB apart")
