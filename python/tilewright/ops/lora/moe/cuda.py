"""The experts' ops on Hopper: plans a call for the kernels in csrc/lora/cuda/moe."""

from typing import TypeVar

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors, require_hopper
from tilewright._runtime.binding import bind, count_sms
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.lora.moe.calls import Apply, Update, layout_of
from tilewright.ops.lora.table import max_tiles

_Call = TypeVar("_Call", Update, Apply)

_MAX_RANK, _MAX_SLICES = 128, 4
_MAX_RANK_OF_TWO_SLICES, _MIN_TILE_OF_TWO_SLICES = 16, 32
_LONGEST_ROW = 1 << 24  # positions within a step of a matrix are 32-bit
_TILE_SIZES = (16, 32, 64)
_CLUSTERS = (1, 2, 4, 8)
_MIN_WEIGHTS = 20_000  # bytes, for each block of a cluster

_MAX_GROUPS = 1 << 14  # the sort counts them in shared memory
_SORT_THREADS = 1024
_SORT_TURNS = 4  # a lone block keeps so many pairs for each thread


def update(call: Update) -> Launch[Update]:
    require_hopper(call.table.device)
    _require_at_most(_MAX_GROUPS, "experts of all adapters", layout_of(call).max_loras)
    _require_at_most(_SORT_THREADS, "experts for each token", call.top_k)
    top_k = max(call.top_k, 1)
    is_small = call.pairs // top_k <= _SORT_TURNS * (_SORT_THREADS // top_k)
    # With a warp to spare for the header, and enough to clear the counts quickly.
    threads = min(-(-max(call.pairs, top_k) // 128) * 128 + 32, _SORT_THREADS)
    return _bind("moe_update", call, cluster=1 if is_small else _CLUSTERS[-1], threads=threads)


def apply(call: Apply) -> Launch[Apply]:
    require_hopper(call.table.device)
    if call.x.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {call.x.dtype}")
    if call.writes_nothing():
        return do_nothing
    _require_at_most(_MAX_RANK, "ranks", call.a[0].shape[2])
    _require_at_most(_MAX_SLICES, "slices", len(call.a))
    weights = [matrix for matrix in (*call.a, *call.b) if matrix.numel()]
    rows = [tensor for tensor in (call.x, *call.outputs()) if tensor.numel()]
    if not in_vectors([*rows, *weights], 8):
        raise Declined("it needs contiguous rows of whole 16-byte vectors, aligned to 16 bytes")
    lengths = [*(matrix.stride(2) for matrix in weights), *(row.shape[-1] for row in rows)]
    _require_at_most(_LONGEST_ROW, "values in a row", max(lengths))

    tiles = max_tiles(_choose_tile(call), call.pairs, layout_of(call).max_loras)
    cluster = _choose_cluster(call, tiles)
    k_splits = 1 if modes.batch_invariant else cluster  # which alone sets the order of a sum
    plan = {"tiles": tiles, "cluster": cluster, "k_splits": k_splits}
    return _bind("moe_apply", call, block_slices=_choose_block_slices(call), **plan)


def _choose_tile(call: Update | Apply) -> int:
    """Large tiles read the weights less often, but must be many, and have a chance to fill."""
    ways = max(3 * count_sms(call.table.device), layout_of(call).max_loras // 4)
    return max(size for size in _TILE_SIZES if size <= max(call.pairs // ways, _TILE_SIZES[0]))


def _choose_block_slices(call: Apply) -> int:
    """Large tiles wait for x, which two slices of few ranks have the registers to share."""
    has_room = len(call.a) % 2 == 0 and call.a[0].shape[2] <= _MAX_RANK_OF_TWO_SLICES
    return 2 if has_room and _choose_tile(call) >= _MIN_TILE_OF_TWO_SLICES else 1


def _choose_cluster(call: Apply, tiles: int) -> int:
    """Few tiles are spread over the SMs."""
    weights = sum(matrix[0, 0].nbytes for matrix in (*call.a, *call.b)) // len(call.a)
    most = min(count_sms(call.table.device) // (tiles * len(call.a)), weights // _MIN_WEIGHTS)
    return max(size for size in _CLUSTERS if size <= max(most, 1))


def _require_at_most(limit: int, things: str, count: int) -> None:
    if count > limit:
        raise Declined(f"it takes up to {limit} {things}, not {count}")


def _bind(op: str, call: _Call, **plan: int) -> Launch[_Call]:
    if call.table.data_ptr() % 16:
        raise Declined("it needs a plan whose table is aligned to 16 bytes")
    common = {"table_starts": layout_of(call).starts, "tile_pairs": _choose_tile(call)}
    return bind("lora", op, call, call.table.device, **common, **plan)
