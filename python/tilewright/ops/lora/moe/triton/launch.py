"""The Triton back end of LoRA on experts: a launch for each slice, and no scratch memory.

The update finds each pair's group, and leaves the sort to that of the dense plan.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright._runtime.checks import HALF_DTYPES
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.lora.moe.calls import Apply, Update, layout_of, sort_of
from tilewright.ops.lora.moe.triton import kernels
from tilewright.ops.lora.table import TILE_SIZES, max_tiles
from tilewright.ops.lora.triton import launch as dense

_TILE = TILE_SIZES[0]
_PAIRS_PER_PROGRAM = 256
_WEIGHTS_AT_ONCE = 8192


def update(call: Update) -> Launch[Update]:
    require_triton(call.table.device)
    sort = dense.lora_plan_update(sort_of(call))
    find = kernels.find_groups[grid(cdiv(call.pairs, _PAIRS_PER_PROGRAM))]
    fixed = (
        *(call.pairs, call.top_k, call.max_loras, call.num_experts),
        *(*call.ids.stride(), *call.topk_ids.stride(), *_optional(call.expert_map, 1)),
        call.num_experts if call.expert_map is None else len(call.expert_map),
        *(*_optional(call.adapter_enabled, 1), _PAIRS_PER_PROGRAM),
    )

    def launch(call: Update) -> None:
        groups = sort_of(call)
        if call.pairs:
            optional = _given(call.table, call.expert_map, call.adapter_enabled)
            find(call.ids, call.topk_ids, *optional, groups.ids, *fixed)
        sort(groups)

    return on_device(call.table.device, launch)


def apply(call: Apply) -> Launch[Apply]:
    require_triton(call.table.device)
    if call.x.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {call.x.dtype}")
    if call.writes_nothing():
        return do_nothing
    layout, (rank, k) = layout_of(call), call.a[0].shape[2:]
    programs = max_tiles(_TILE, call.pairs, layout.max_loras)
    run = kernels.apply_slice[grid(programs, k, call.y.shape[2])]
    ranks = max(next_power_of_2(rank), 16)
    aligned = have_aligned_rows(call.x, *call.a, *call.b, *call.outputs())
    block = min(_WEIGHTS_AT_ONCE // ranks, 128 if aligned else 64)

    def fixed_for(a: Tensor, b: Tensor) -> tuple[int, ...]:
        return (
            *(layout.tiles(_TILE), layout.order, call.pairs, call.top_k, call.num_experts),
            *(int(call.accumulate), rank, k, b.shape[2], *_optional(call.ranks, 1)),
            *(*_optional(call.scales, 1), *_optional(call.topk_weights, 2)),
            *(*call.per_pair().stride(), *call.per_expert(a).stride()),
            *(*call.per_expert(b).stride(), *call.y.stride(), _TILE, ranks, block, aligned),
        )

    fixed = list(map(fixed_for, call.a, call.b))

    def launch(call: Apply) -> None:
        floats = _given(call.table.view(torch.float32), call.scales, call.topk_weights)
        for s, (a, b, y) in enumerate(zip(call.a, call.b, call.outputs(), strict=True)):
            true_ranks = call.table if call.ranks is None else call.ranks.expand(len(fixed), -1)[s]
            data = call.x, a, b, y, call.table, true_ranks, *floats, float(call.scale)
            run(*data, *fixed[s], num_stages=3 if aligned else 1)

    return on_device(call.table.device, launch)


def _optional(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """Its flag, and its last strides."""
    return (0,) * (1 + axes) if tensor is None else (1, *tensor.stride()[-axes:])


def _given(stand_in: Tensor, *tensors: Tensor | None) -> list[Tensor]:
    """An unread stand-in for an absent tensor spares a compiled variant."""
    return [stand_in if tensor is None else tensor for tensor in tensors]
