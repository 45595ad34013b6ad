"""The grouped GEMM on Hopper: csrc/gemm/cuda/grouped."""

from functools import partial
from typing import NamedTuple

import torch

from tilewright._runtime import binding
from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    require_hopper,
    tma_supports,
)
from tilewright.ops.gemm.cuda_limits import require_vectors
from tilewright.ops.gemm.grouped.calls import GroupedCall, count_rows, most_chunks, writes_nothing

_MAX_SIZE = 2**30
_MAX_ROW_BYTES = 2**32 - 1
_MAX_TILE_ROWS = {2: 256, 1: 160}  # by the bytes of an operand's value

# Mean rows in a group. From the first on, the L2 fetches ahead; from the second, tiles differ so
# much in cost that dealing them on demand pays for resetting a counter.
_MANY_ROWS, _UNEVEN_ROWS = 8, 48
# From these sizes on, gathering within the kernel costs more than a pass ahead of it.
_COPIED_ROWS, _COPIED_COLUMNS = 128, 1024
_LONG_TILE_ROWS, _TALL_TILE_ROWS = 128, 192
_TILE_COLUMNS = 128
_SHORT_K_BYTES = 384  # up to which the time is that of writing the result


class _LongGroups(NamedTuple):
    """The mean rows in a group at which fp8 takes each of these."""

    kernel: int
    tall_tiles: int
    dealing: range


_LONG_GROUPS = _LongGroups(32, _TALL_TILE_ROWS, range(_UNEVEN_ROWS, _MAX_SIZE + 1))
# The counter answers later than a short tile ends, so it pays only where tiles differ the most.
_LONG_GROUPS_OF_A_SHORT_K = _LongGroups(16, 64, range(128, 257))


class _Plan(NamedTuple):
    """As grouped/problem.h describes it."""

    tile_rows: int
    tile_columns: int
    has_long_groups: bool
    deals_on_demand: bool
    fetches_ahead: bool


def grouped_gemm(call: GroupedCall) -> Launch[GroupedCall]:
    require_hopper(call.a.device)
    if writes_nothing(call):
        return do_nothing
    _require_served(call)
    return _bind(call, _choose(call))


def _choose(call: GroupedCall) -> _Plan:
    _, k, n = call.b.shape
    mean, has_short_k = _mean_rows(call), k * call.a.itemsize <= _SHORT_K_BYTES
    long = _LONG_GROUPS_OF_A_SHORT_K if has_short_k else _LONG_GROUPS
    is_long = call.a.itemsize == 1 and mean >= long.kernel
    if is_long:
        tile_rows = _TALL_TILE_ROWS if mean >= long.tall_tiles else _LONG_TILE_ROWS
    else:
        tile_rows = min(_MAX_TILE_ROWS[call.a.itemsize], 32 * (1 + mean // 4))  # 8 times the mean
    # An SM takes in only so much, so tiles that would leave two in three idle are cut in two.
    tiles = most_chunks(call, tile_rows) * -(-n // _TILE_COLUMNS)
    is_narrow = not is_long and 3 * tiles <= binding.count_sms(call.a.device)
    return _Plan(
        tile_rows=tile_rows,
        tile_columns=_TILE_COLUMNS // 2 if is_narrow else _TILE_COLUMNS,
        has_long_groups=is_long,
        deals_on_demand=mean in long.dealing if is_long else mean >= _UNEVEN_ROWS,
        fetches_ahead=mean >= _MANY_ROWS,
    )


def _bind(call: GroupedCall, plan: _Plan) -> Launch[GroupedCall]:
    mean, n, is_long = _mean_rows(call), call.b.shape[2], plan.has_long_groups
    sizes = {"rows": count_rows(call), "a_rows": len(call.a)}
    bind = partial(binding.bind, "gemm", "grouped_gemm", **sizes, **plan._asdict())
    if call.gather is None or not (is_long or (mean >= _COPIED_ROWS and n >= _COPIED_COLUMNS)):
        return bind(call, call.a.device, copies_a=call.gather is not None or not mean)
    launch = bind(_sorted(call, is_long, "meta"), call.a.device, copies_a=False)
    return lambda call: launch(_sorted(call, is_long))


def _mean_rows(call: GroupedCall) -> int:
    return count_rows(call) // len(call.b)


def _sorted(call: GroupedCall, with_scales: bool, device: str | None = None) -> GroupedCall:
    """With the rows of `a` in order. The kernel still reads `gather`, for padding."""
    assert call.gather is not None
    rows = call.gather.to(device).clamp(0, len(call.a) - 1)
    a = call.a.to(device).view(torch.int32).index_select(0, rows).view(call.a.dtype)
    if call.scale_a is None or not with_scales:
        return call._replace(a=a)
    return call._replace(a=a, scale_a=call.scale_a.to(device).index_select(0, rows))


def _require_served(call: GroupedCall) -> None:
    if (size := max(count_rows(call), len(call.a), len(call.out), *call.b.shape)) > _MAX_SIZE:
        raise Declined(f"it takes sizes up to {_MAX_SIZE}, not {size}")
    if not call.a.shape[1]:
        raise Declined("it needs a K above 0")
    for name, x in ("a", call.a), ("b.mT", call.b.mT), ("out", call.out):
        require_vectors(**{name: x})
        if not tma_supports(x) or x.stride(-2) * x.itemsize > _MAX_ROW_BYTES:
            raise Declined(f"it takes no stride of 0 in {name}, and no rows that lie 4 GiB apart")
