"""The Triton back end of multi-LoRA.

Shrink and expand are a launch each for every three slices. Between them lies the only scratch
memory: the fp32 intermediate, once for each part that K is split into.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright._runtime.checks import HALF_DTYPES
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.lora.calls import Apply, Expand, Shrink, Update, slices_and_rank
from tilewright.ops.lora.table import TILE_SIZES, Layout, max_tiles
from tilewright.ops.lora.triton import kernels, plan

MAX_PARTS = 8
_INVARIANT_PARTS = 4
_MIN_PART_K = 512
_BUSY_PROGRAMS = 256  # enough to fill a large GPU
_TOKENS_FOR_LARGE_TILES = 64  # per adapter slot
_COLUMNS = 128
_SUMS_PER_PROGRAM = 256
_MAX_SORTERS = 128

_Call = Shrink | Expand | Apply


def lora_plan_update(call: Update) -> Launch[Update]:
    require_triton(call.table.device)
    tokens, layout = call.ids.shape[0], Layout(call.max_loras, call.max_tokens)
    step, some = plan.PLACED_AT_ONCE.value, max(tokens, 1)  # a program writes the header
    span = step * cdiv(some, step * _MAX_SORTERS)
    run, settle = plan.sort_tokens[(cdiv(some, span) + 1,)], plan.settle[(1,)]
    fixed = (call.ids.stride(0), tokens, call.max_loras, span, *layout.starts)

    def launch(call: Update) -> None:
        run(call.ids, call.table, *fixed, num_warps=plan.WARPS, num_stages=1)
        settle()

    return on_device(call.table.device, launch)


def lora_shrink(call: Shrink) -> Launch[Shrink]:
    _require_served(call.x)
    size = call.hidden.numel()
    if size == 0:
        return do_nothing
    if call.max_loras == 0:
        return _write_zeros
    shape, shrink = _prepare_shrink(call)
    add = kernels.add_partials[grid(cdiv(size, _SUMS_PER_PROGRAM))]
    ids_start = Layout(call.max_loras, call.max_tokens).ids
    fixed = (ids_start, shape[0], size, *shape[2:], *call.hidden.stride(), _SUMS_PER_PROGRAM)

    def launch(call: Shrink) -> None:
        add(shrink(call), call.hidden, call.table, *fixed)

    return on_device(call.x.device, launch)


def lora_expand(call: Expand) -> Launch[Expand]:
    _require_served(call.y)
    if call.tokens == 0 or call.max_loras == 0:
        return do_nothing
    expand = _prepare_expand(call, call.hidden[None], accumulate=call.accumulate)
    return on_device(call.y.device, lambda call: expand(call, call.hidden))


def lora_apply(call: Apply) -> Launch[Apply]:
    _require_served(call.x)
    if call.x.numel() == 0 or call.a[0].numel() == 0:
        return do_nothing
    shape, shrink = _prepare_shrink(call)
    partials = torch.empty(shape, dtype=torch.float32, device="meta")
    expand = _prepare_expand(call, partials, accumulate=True)
    return on_device(call.x.device, lambda call: expand(call, shrink(call)))


def _write_zeros(call: Shrink) -> None:
    call.hidden.zero_()


class _Tiling(NamedTuple):
    tokens: int
    tiles: int


def _choose_tiling(call: _Call, *, aligned: bool) -> _Tiling:
    """Large tiles use other tensor-core instructions, so batch invariance keeps to small ones."""
    crowded = next_power_of_2(call.tokens) >= _TOKENS_FOR_LARGE_TILES * call.max_loras
    size = TILE_SIZES[crowded and aligned and not modes.batch_invariant]
    return _Tiling(size, max_tiles(size, call.tokens, call.max_loras))


def _choose_parts(call: Shrink | Apply, programs: int) -> int:
    """Split K until the GPU is full, or, for batch invariance, whatever the batch."""
    wanted = _INVARIANT_PARTS if modes.batch_invariant else cdiv(_BUSY_PROGRAMS, programs)
    return int(max(min(wanted, MAX_PARTS, call.x.shape[1] // _MIN_PART_K), 1))


def _prepare_shrink(
    call: Shrink | Apply,
) -> tuple[tuple[int, ...], Callable[[Shrink | Apply], Tensor]]:
    """The shape of the partial sums, and a function that computes them."""
    (slices, rank), k = slices_and_rank(call), call.x.shape[1]
    sources = [0] * slices if call.packed else range(slices)  # each slice's tensor in `a`
    aligned = have_aligned_rows(call.x, *call.a)
    tiling = _choose_tiling(call, aligned=aligned)
    rank_block = min(max(next_power_of_2(rank), 16), 64)
    per_slice = tiling.tiles * cdiv(rank, rank_block)
    parts = _choose_parts(call, per_slice * slices)
    shape = (parts, slices, call.tokens, rank)
    block_k = 256 if tiling.tokens + rank_block <= 48 else 128
    if not aligned or tiling.tokens > 64:
        block_k = 64
    stages = 3 if aligned else 1

    launches = []
    for group in _slice_groups([_strides(call.a[s]) for s in sources]):
        fixed = (
            *_shared_layout(call, tiling, group[0], rank),
            *((0, 0) if call.scales is None else (1, call.scales.stride(0))),
            *(len(group), parts, k, *call.x.stride(), *_strides(call.a[sources[group[0]]])),
            *(int(call.packed), slices * call.tokens * rank, call.tokens * rank),
            *(tiling.tokens, rank_block, block_k, aligned),
        )
        run = kernels.shrink[grid(per_slice * len(group) * parts, k)]
        launches.append((run, [sources[s] for s in _padded(group)], fixed))

    def shrink(call: Shrink | Apply) -> Tensor:
        partials = call.x.new_empty(shape, dtype=torch.float32)
        # Unread stand-ins for absent tensors spare a compiled variant each.
        ranks = call.table if call.ranks is None else call.ranks
        scales = partials if call.scales is None else call.scales
        data = (partials, call.table, ranks, scales, float(call.scale))
        for run, own, fixed in launches:
            run(call.x, *[call.a[s] for s in own], *data, *fixed, num_stages=stages)
        return partials

    return shape, shrink


def _prepare_expand(
    call: Expand | Apply, partials: Tensor, *, accumulate: bool
) -> Callable[[Expand | Apply, Tensor], None]:
    """A function that expands the sum of anything laid out like `partials` [parts, S, T, R]."""
    widths, rank = [b.shape[-2] for b in call.b], partials.shape[3]
    outputs = call.y.narrow(1, call.offset, sum(widths)).split(widths, dim=1)
    aligned = have_aligned_rows(partials, *call.b, *outputs)
    tiling = _choose_tiling(call, aligned=aligned)

    launches = []
    for group in _slice_groups([b.stride()[-2:] for b in call.b]):
        own_widths = [widths[s] for s in group] + [0] * (kernels.SLICES - len(group))
        fixed = (
            *_shared_layout(call, tiling, group[0], rank),
            *(int(accumulate), partials.shape[0], *partials.stride(), *own_widths),
            *(*(call.b[s].stride(0) for s in _padded(group)), *call.b[group[0]].stride()[-2:]),
            *(call.offset + sum(widths[: group[0]]), *call.y.stride()),
            *(tiling.tokens, 16 if rank <= 16 else 32, _COLUMNS, aligned),
        )
        if blocks := sum(cdiv(width, _COLUMNS) for width in own_widths):
            run = kernels.expand[grid(tiling.tiles * blocks, sum(own_widths))]
            launches.append((run, _padded(group), fixed))

    def expand(call: Expand | Apply, partials: Tensor) -> None:
        data = (call.y, call.table, call.table if call.ranks is None else call.ranks)
        for run, slices, fixed in launches:
            # One stage: ptxas before 13.3 miscompiles a pipelined MMA of a value cast in-loop.
            run(partials, *[call.b[s] for s in slices], *data, *fixed, num_stages=1)

    return expand


def _shared_layout(call: _Call, tiling: _Tiling, first_slice: int, rank: int) -> tuple[int, ...]:
    """The arguments of both kernels from `tiles_start` to `ranks_adapter`."""
    layout = Layout(call.max_loras, call.max_tokens)
    ranks = (0, 0, 0) if call.ranks is None else (1, *(0, *call.ranks.stride())[-2:])
    return layout.tiles(tiling.tokens), layout.order, call.tokens, first_slice, rank, *ranks


def _slice_groups(strides: Sequence[Any]) -> Iterator[list[int]]:
    """The slices of each launch: a few neighbours with the same strides."""
    for _, alike in groupby(range(len(strides)), key=strides.__getitem__):
        slices = list(alike)
        for start in range(0, len(slices), kernels.SLICES):
            yield slices[start : start + kernels.SLICES]


def _padded(group: list[int]) -> list[int]:
    return group + group[:1] * (kernels.SLICES - len(group))


def _strides(weights: Tensor) -> tuple[int, ...]:
    return weights.stride(0), *weights.stride()[-2:]


def _require_served(tensor: Tensor) -> None:
    require_triton(tensor.device)
    if tensor.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {tensor.dtype}")
