"""Multi-LoRA on Hopper: plans a call for the kernels in csrc/lora/cuda."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.backend import (
    Declined,
    DoesNotFit,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
)
from tilewright._runtime.binding import bind, count_sms
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.lora.calls import Apply, Expand, Shrink, slices_and_rank
from tilewright.ops.lora.cuda import config
from tilewright.ops.lora.table import TILE_SIZES, Layout, max_tiles

_Call = Shrink | Expand | Apply

_DECODE_TILE, _PREFILL_TILE = TILE_SIZES
_MAX_SLICES = 4
_MAX_RANKS = 1024  # of all the slices in a launch: their intermediate must fit in shared memory
LONGEST_ROW = 1 << 30  # positions within a row are 32-bit
# csrc/lora/cuda/intermediate.cuh says why.
_INTERMEDIATE_DTYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}


class KernelLaunch(NamedTuple):
    variant: str  # see `Variant` in csrc/lora/cuda/params.h
    step: config.Step | None = None
    tiles: int = 0


def lora_shrink(call: Shrink) -> Launch[Shrink]:
    _require_served(call.x)
    return _in_groups(call)


def lora_expand(call: Expand) -> Launch[Expand]:
    _require_served(call.y)
    return _in_groups(call)


def lora_apply(call: Apply) -> Launch[Apply]:
    _require_served(call.x)
    _require_served(call.y)
    return _in_groups(call)


def _require_served(rows: Tensor) -> None:
    require_hopper(rows.device)
    if rows.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {rows.dtype}")
    if rows.shape[1] > LONGEST_ROW:
        raise Declined(f"it takes rows of up to {LONGEST_ROW} values, not {rows.shape[1]}")


def _in_groups(call: _Call) -> Launch[_Call]:
    """The slices go together, unless they are very many or very wide."""
    if is_one_group(call):
        return _one_group(call, 0)
    slices, step = slices_and_rank(call)[0], _slices_of_a_group(call)
    parts = [slice(start, start + step) for start in range(0, slices, step)]
    launches = [_one_group(_narrow(call, part), part.start) for part in parts]

    def launch(call: _Call) -> None:
        for part, one in zip(parts, launches, strict=True):
            one(_narrow(call, part))

    return launch


def is_one_group(call: _Call) -> bool:
    return slices_and_rank(call)[0] <= _slices_of_a_group(call)


def _slices_of_a_group(call: _Call) -> int:
    return min(_MAX_SLICES, _MAX_RANKS // max(slices_and_rank(call)[1], 1))


def _narrow(call: _Call, part: slice) -> _Call:
    """The same call on some of its slices."""
    changes: dict[str, Any] = {}
    if not isinstance(call, Expand) and not call.packed:
        changes["a"] = call.a[part]
    if not isinstance(call, Shrink):
        changes["b"] = call.b[part]
        changes["offset"] = call.offset + sum(b.shape[-2] for b in call.b[: part.start])
    if not isinstance(call, Apply):
        changes["hidden"] = call.hidden[part]
    if call.ranks is not None and call.ranks.dim() == 2:
        changes["ranks"] = call.ranks[part]
    return call._replace(**changes)


def _one_group(call: _Call, first_slice: int) -> Launch[_Call]:
    if call.table.data_ptr() % 16:
        raise Declined("it needs a plan whose table is aligned to 16 bytes")
    if not call.tokens:
        return do_nothing
    return _fitted(call, first_slice, config.Device(count_sms(call.table.device)))


def _fitted(call: _Call, first_slice: int, device: config.Device) -> Launch[_Call]:
    """If the device cannot hold one of the kernels, the schedule is chosen again without it."""
    work = work_of(call)
    vectorised = _is_vectorised(call, work.rank)
    steps = _choose_steps(call, work, device, vectorised) if call.max_loras else []
    launches = [launch_of(step, work, vectorised) for step in steps]
    padding = [KernelLaunch("clear_padding")] if isinstance(call, Shrink) else []
    try:
        return _bind(call, first_slice, launches + padding)
    except DoesNotFit:
        for step, launch in zip(steps, launches, strict=True):
            try:
                _bind(call, first_slice, [launch])
            except DoesNotFit:
                return _fitted(call, first_slice, device.refusing(step))
        raise


def work_of(call: _Call) -> config.Work:
    slices, rank = slices_and_rank(call)
    k = None if isinstance(call, Expand) else call.x.shape[1]
    columns = 0 if isinstance(call, Shrink) else sum(b.shape[-2] for b in call.b)
    mixed_ranks = call.ranks is not None
    return config.Work(call.tokens, call.max_loras, k, columns, rank, slices, mixed_ranks)


def _bind(call: _Call, first_slice: int, launches: list[KernelLaunch]) -> Launch[_Call]:
    return bind("lora", "lora", call, call.table.device, **plan_of(call, launches, first_slice))


def plan_of(
    call: _Call, launches: Sequence[KernelLaunch], first_slice: int = 0
) -> dict[str, object]:
    """What the binding is told besides the call."""
    slices, rank = slices_and_rank(call)
    return {
        "first_slice": first_slice,
        "slices": slices,
        "rank": rank,
        "launches": launches,
        "table_starts": Layout(call.max_loras, call.max_tokens).starts,
        "hidden_in_vectors": isinstance(call, Apply) or _has_hidden_in_vectors(call),
    }


def _has_hidden_in_vectors(call: Shrink | Expand) -> bool:
    dtype = (call.y if isinstance(call, Expand) else call.x).dtype
    return call.hidden.dtype == _INTERMEDIATE_DTYPES[dtype] and in_vectors([call.hidden], 8)


def _choose_steps(
    call: _Call, work: config.Work, device: config.Device, vectorised: bool
) -> list[config.Step]:
    expands = not isinstance(call, Shrink)
    steps = config.choose(
        work,
        device,
        vectorised=vectorised and (isinstance(call, Shrink) or in_vectors(call.b, 8)),
        batch_invariant=modes.batch_invariant,
    )
    return [step for step in steps if expands or not isinstance(step, config.PrefillExpand)]


def launch_of(step: config.Step, work: config.Work, vectorised: bool) -> KernelLaunch:
    if isinstance(step, config.Decode):
        fastest = "decode_fast_path" if step.takes_fast_path(work) else "decode"
        variant, tile = fastest if vectorised else "decode_strided", _DECODE_TILE
    else:
        shrinks = isinstance(step, config.PrefillShrink)
        variant, tile = "prefill_shrink" if shrinks else "prefill_expand", _PREFILL_TILE
    tiles = min(max_tiles(tile, work.tokens, work.adapters), step.predicate.most)
    return KernelLaunch(variant, step, tiles)


def _is_vectorised(call: _Call, rank: int) -> bool:
    """Whether every row can be moved in whole vectors: 8 values, or 4 of a narrow B."""
    if not isinstance(call, Expand) and not in_vectors([call.x, *call.a], 8):
        return False
    if isinstance(call, Shrink):
        return True
    widths = [b.shape[-2] for b in call.b]
    return (
        not any(size % 8 for size in (call.offset, *widths))
        and in_vectors([call.y[:, : sum(widths)]], 8)
        and in_vectors(call.b, 4 if rank <= 16 else 8)
    )
