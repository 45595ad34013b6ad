"""Multi-LoRA on Hopper: describes a call to the kernels in csrc/lora/cuda."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime import modes, native
from tilewright._runtime.backend import (
    Declined,
    DoesNotFit,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
)
from tilewright._runtime.binding import current_stream
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.ops.lora.calls import Apply, Expand, Shrink
from tilewright.ops.lora.cuda import config
from tilewright.ops.lora.table import TILE_SIZES, Layout, max_tiles

_Call = Shrink | Expand | Apply

_DECODE_TILE, _PREFILL_TILE = TILE_SIZES
_MAX_SLICES = 4
_MAX_RANKS = 1024  # of all the slices in a launch: their intermediate must fit in shared memory
_LONGEST_ROW = 1 << 30  # positions within a row are 32-bit
# csrc/lora/cuda/intermediate.cuh says why.
_INTERMEDIATE_DTYPES = {torch.bfloat16: torch.bfloat16, torch.float16: torch.float32}


def lora_shrink(call: Shrink) -> Launch[Shrink]:
    _require_served(call.x)
    return _in_groups(call, len(call.a), call.a[0].shape[-2])


def lora_expand(call: Expand) -> Launch[Expand]:
    _require_served(call.y)
    return _in_groups(call, len(call.b), call.hidden.shape[2])


def lora_apply(call: Apply) -> Launch[Apply]:
    _require_served(call.x)
    _require_served(call.y)
    return _in_groups(call, len(call.a), call.a[0].shape[-2])


def _require_served(rows: Tensor) -> None:
    require_hopper(rows.device)
    if rows.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {rows.dtype}")
    if rows.shape[1] > _LONGEST_ROW:
        raise Declined(f"it takes rows of up to {_LONGEST_ROW} values, not {rows.shape[1]}")


def _in_groups(call: _Call, slices: int, rank: int) -> Launch[_Call]:
    """The slices go together, unless they are very many or very wide."""
    step = min(_MAX_SLICES, _MAX_RANKS // max(rank, 1))
    if slices <= step:
        return _one_group(call, rank)
    parts = [slice(start, start + step) for start in range(0, slices, step)]
    launches = [_one_group(_narrow(call, part), rank) for part in parts]

    def launch(call: _Call) -> None:
        for part, one in zip(parts, launches, strict=True):
            one(_narrow(call, part))

    return launch


def _narrow(call: _Call, part: slice) -> _Call:
    """The same call on some of its slices."""
    changes: dict[str, Any] = {}
    if not isinstance(call, Expand):
        changes["a"] = call.a[part]
    if not isinstance(call, Shrink):
        changes["b"] = call.b[part]
        changes["offset"] = call.offset + sum(b.shape[-2] for b in call.b[: part.start])
    if not isinstance(call, Apply):
        changes["hidden"] = call.hidden[part]
    if call.ranks is not None and call.ranks.dim() == 2:
        changes["ranks"] = call.ranks[part]
    return call._replace(**changes)


def _one_group(call: _Call, rank: int) -> Launch[_Call]:
    extension = native.load("lora")
    if call.table.data_ptr() % 16:
        raise Declined("it needs a plan whose table is aligned to 16 bytes")
    if not call.tokens:
        return do_nothing
    num_sms = torch.cuda.get_device_properties(call.table.device).multi_processor_count
    return _fitted(extension, call, rank, config.Device(num_sms))


def _fitted(extension: Any, call: _Call, rank: int, device: config.Device) -> Launch[_Call]:
    """Each kernel asks whether the device can hold it. If not, the schedule is chosen again."""
    params, slices = _describe(extension, call, rank)
    kernels = extension.Launch(
        slices,
        extension.Layout(*Layout(call.max_loras, call.max_tokens).starts),
        is_bf16=_dtype(call) == torch.bfloat16,
        device=call.table.device.index,
    )
    vectorised = _is_vectorised(call, rank)
    columns = sum(part.columns for part in slices)
    k = None if isinstance(call, Expand) else params.k
    mixed_ranks = call.ranks is not None
    work = config.Work(call.tokens, call.max_loras, k, columns, rank, len(slices), mixed_ranks)
    steps = _choose_steps(call, work, device, vectorised) if call.max_loras else []
    for step in steps:
        tile = _DECODE_TILE if isinstance(step, config.Decode) else _PREFILL_TILE
        _describe_step(extension, params, step)
        tiles = min(max_tiles(tile, call.tokens, call.max_loras), step.predicate.most)
        try:
            kernels.add(params, _variant(extension.Variant, step, work, vectorised), tiles)
        except DoesNotFit:
            return _fitted(extension, call, rank, device.refusing(step))
    if isinstance(call, Shrink):
        kernels.add(params, extension.Variant.CLEAR_PADDING, 0)
    has_scratch = isinstance(call, Apply) and any(map(_is_prefill_expand, steps))
    return _bind(call, kernels.run, (len(slices), call.tokens, rank) if has_scratch else None)


def _dtype(call: _Call) -> torch.dtype:
    return (call.y if isinstance(call, Expand) else call.x).dtype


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
    return [step for step in steps if expands or not _is_prefill_expand(step)]


def _is_prefill_expand(step: config.Step) -> bool:
    return isinstance(step, config.PrefillExpand)


def _variant(variants: Any, step: config.Step, work: config.Work, vectorised: bool) -> Any:
    if isinstance(step, config.PrefillShrink):
        return variants.PREFILL_SHRINK
    if isinstance(step, config.PrefillExpand):
        return variants.PREFILL_EXPAND
    if not vectorised:
        return variants.DECODE_STRIDED
    return variants.DECODE_FAST_PATH if step.takes_fast_path(work) else variants.DECODE


def _bind(call: _Call, run: Callable[..., None], scratch: tuple[int, ...] | None) -> Launch[_Call]:
    """`scratch` is the shape of the intermediate, if it must pass through memory of our own."""
    shrinks, expands = not isinstance(call, Expand), not isinstance(call, Shrink)
    device, dtype = call.table.device.index, _INTERMEDIATE_DTYPES[_dtype(call)]

    def launch(call: Any) -> None:
        if shrinks and expands:
            hidden = call.x.new_empty(scratch, dtype=dtype) if scratch else None
        else:
            hidden = call.hidden
        run(
            current_stream(device),
            call.table.data_ptr(),
            call.x.data_ptr() if shrinks else 0,
            [a.data_ptr() for a in call.a] if shrinks else [],
            0 if hidden is None else hidden.data_ptr(),
            [b.data_ptr() for b in call.b] if expands else [],
            call.y.data_ptr() if expands else 0,
            call.scale if shrinks else 1.0,
            call.scales.data_ptr() if shrinks and call.scales is not None else 0,
            0 if call.ranks is None else call.ranks.data_ptr(),
        )

    return launch


def _describe_step(extension: Any, params: Any, step: config.Step) -> None:
    """A step's fields have the names of the `Params` that they set."""
    fields = step._asdict()
    fields["predicate"] = extension.Predicate(*step.predicate)
    fields["sum_order"] = extension.SumOrder(*step.sum_order)
    for name, value in fields.items():
        setattr(params, name, value)


def _describe(extension: Any, call: _Call, rank: int) -> tuple[Any, list[Any]]:
    """The kernel's `Params` and `Slice`s, but for the addresses and the schedule."""

    def strides(tensor: Tensor) -> Any:
        return extension.Strides(tensor.stride(0), tensor.stride(-2), tensor.stride(-1))

    params = extension.Params()
    params.tokens, params.rank = call.tokens, rank
    params.accumulate = not isinstance(call, Expand) or call.accumulate
    slices = [extension.Slice() for _ in (call.b if isinstance(call, Expand) else call.a)]
    intermediate = _INTERMEDIATE_DTYPES[_dtype(call)]
    if isinstance(call, Apply):
        params.stages = extension.Stages.BOTH
        params.hidden_strides = extension.Strides(call.tokens * rank, rank, 1)
        params.hidden_is_fp32 = intermediate == torch.float32
        params.hidden_in_vectors = True
    else:
        lone = extension.Stages.SHRINK if isinstance(call, Shrink) else extension.Stages.EXPAND
        params.stages = lone
        params.hidden_strides = strides(call.hidden)
        params.hidden_is_fp32 = call.hidden.dtype == torch.float32
        params.hidden_in_vectors = call.hidden.dtype == intermediate and in_vectors(
            [call.hidden], 8
        )
    if not isinstance(call, Expand):
        params.k = call.x.shape[1]
        params.x_strides = strides(call.x)
        params.scales_stride = 0 if call.scales is None else call.scales.stride(0)
        for part, a in zip(slices, call.a, strict=True):
            part.a_strides = strides(a)
    if not isinstance(call, Shrink):
        params.y_strides = strides(call.y)
        starts = accumulate((b.shape[-2] for b in call.b), initial=call.offset)
        for part, b, start in zip(slices, call.b, starts, strict=False):
            part.b_strides = strides(b)
            part.columns = b.shape[-2]
            part.y_offset = start * call.y.stride(1)
    if call.ranks is not None:
        params.ranks_slice_stride = call.ranks.stride(0) if call.ranks.dim() == 2 else 0
        params.ranks_adapter_stride = call.ranks.stride(-1)
    return params, slices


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
