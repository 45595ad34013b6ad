"""The grouped GEMM on Hopper: csrc/gemm/cuda/grouped."""

from functools import partial

import torch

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

# Mean rows in a group. From the first on, TMA brings them; from the second, tiles differ so much
# in cost that dealing them on demand pays for resetting a counter.
_MANY_ROWS, _UNEVEN_ROWS = 8, 32
# From these sizes on, gathering within the kernel costs more than a pass ahead of it.
_COPIED_ROWS, _COPIED_COLUMNS = 128, 1024


def grouped_gemm(call: GroupedCall) -> Launch[GroupedCall]:
    require_hopper(call.a.device)
    if writes_nothing(call):
        return do_nothing
    _require_served(call)
    rows, (groups, k, n) = count_rows(call), call.b.shape
    mean = rows // groups
    bind = partial(
        binding.bind,
        "gemm",
        "grouped_gemm",
        rows=rows,
        a_rows=len(call.a),
        tile_rows=min(_MAX_TILE_ROWS[call.a.itemsize], 32 * (1 + mean // 4)),  # 8 times the mean
        deals_on_demand=mean >= _UNEVEN_ROWS,
        fetches_ahead=mean >= _MANY_ROWS,
    )
    if call.gather is None or mean < _COPIED_ROWS or n < _COPIED_COLUMNS:
        return bind(call, call.a.device, copies_a=call.gather is not None or mean < _MANY_ROWS)
    gathered = torch.empty(rows, k, dtype=call.a.dtype, device="meta")
    launch = bind(call._replace(a=gathered), call.a.device, copies_a=False)
    return lambda call: launch(_with_gathered_a(call))


def _with_gathered_a(call: GroupedCall) -> GroupedCall:
    """The kernel still reads `gather`, for scales and for padding."""
    assert call.gather is not None
    words = call.a.view(torch.int32).index_select(0, call.gather.clamp(0, len(call.a) - 1))
    return call._replace(a=words.view(call.a.dtype))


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
