"""Multi-LoRA in plain PyTorch: one fp32 matrix product per adapter and slice, on any device.

The plan update never reads from the device. The other ops read back which adapters are in use.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.lora.calls import Apply, Expand, Shrink, Update, slices_and_rank
from tilewright.ops.lora.table import (
    SPREAD_FIELD,
    SPREAD_RUN,
    SPREAD_SLOTS,
    TILE_FIELDS,
    TILE_SIZES,
    TOKENS_FIELD,
    Layout,
    max_tiles,
)


@serves_every_call
def lora_plan_update(call: Update) -> None:
    layout, tokens = Layout(call.max_loras, call.max_tokens), call.ids.shape[0]
    live = (call.ids >= 0) & (call.ids < call.max_loras)
    ids = torch.where(live, call.ids, -1)
    groups, order = torch.where(live, call.ids, call.max_loras).contiguous().sort(stable=True)
    call.table.narrow(0, layout.ids, tokens).copy_(ids)
    call.table.narrow(0, layout.order, tokens).copy_(order)

    places = torch.arange(tokens, device=ids.device)
    before = places - torch.searchsorted(groups, groups)  # tokens of the same group
    remaining = torch.searchsorted(groups, groups, right=True) - places
    for field, size in enumerate(TILE_SIZES):
        tiles = max_tiles(size, tokens, call.max_loras)
        opens = (before % size == 0) & (groups < call.max_loras)
        starts = torch.searchsorted(opens.cumsum(0), places[:tiles], right=True)
        starts = starts.clamp(max=tokens - 1)  # past the last tile, any record will do
        fields = [groups[starts].long(), starts, remaining[starts].clamp(max=size), order[starts]]
        records = call.table.narrow(0, layout.tiles(size), TILE_FIELDS * tiles)
        records.copy_(torch.stack(fields, dim=1).flatten())
        call.table[field].copy_(opens.sum())
    call.table[TOKENS_FIELD].fill_(tokens)
    seen = ids.new_zeros(tokens // SPREAD_RUN + 1, SPREAD_SLOTS + 1)  # the last is for padding
    seen[places // SPREAD_RUN, torch.where(live, ids % SPREAD_SLOTS, SPREAD_SLOTS)] = seen.new_ones(
        ()
    )
    call.table[SPREAD_FIELD].copy_(seen[:, :-1].sum())
    call.table[:1].neg()  # the launch that `table.py` asks for


@serves_every_call
def lora_shrink(call: Shrink) -> None:
    call.hidden.copy_(_hidden(call))


@serves_every_call
def lora_expand(call: Expand) -> None:
    _write_slices(call, call.hidden, accumulate=call.accumulate)


@serves_every_call
def lora_apply(call: Apply) -> None:
    if call.x.numel():
        _write_slices(call, _hidden(call), accumulate=True)


def _hidden(call: Shrink | Apply) -> Tensor:
    slices, max_rank = slices_and_rank(call)
    hidden = call.x.new_zeros((slices, call.tokens, max_rank), dtype=torch.float32)
    for adapter, rows, ranks in _groups(call, slices=slices, rank=max_rank):
        x = call.x[rows].float()
        scale = call.scale if call.scales is None else call.scales[adapter]
        for s, rank in enumerate(ranks):
            a, first = (call.a[0], s * rank) if call.packed else (call.a[s], 0)
            weights = _matrix(a, adapter)[first : first + rank]
            hidden[s, rows, :rank] = scale * (x @ weights.float().T)
    return hidden


def _write_slices(call: Expand | Apply, hidden: Tensor, *, accumulate: bool) -> None:
    widths = [b.shape[-2] for b in call.b]
    outputs = call.y.narrow(1, call.offset, sum(widths)).split(widths, dim=1)
    for adapter, rows, ranks in _groups(call, slices=len(widths), rank=hidden.shape[2]):
        for y, inputs, b, rank in zip(outputs, hidden, call.b, ranks, strict=True):
            if accumulate and rank == 0:
                continue
            delta = inputs[rows, :rank].float() @ _matrix(b, adapter)[:, :rank].float().T
            y[rows] = (y[rows] + delta if accumulate else delta).to(y.dtype)


def _groups(
    call: Shrink | Expand | Apply, *, slices: int, rank: int
) -> Iterator[tuple[int, Tensor, list[int]]]:
    """Each adapter in use, with its rows and its true rank in each slice."""
    layout = Layout(call.max_loras, call.max_tokens)
    order = call.table.narrow(0, layout.order, int(call.table[TOKENS_FIELD])).long()
    order = order[order < call.tokens]
    ids = call.table.narrow(0, layout.ids, call.tokens)
    adapters, counts = ids[order].unique_consecutive(return_counts=True)
    ranks = None if call.ranks is None else call.ranks.cpu().clamp(0, rank).expand(slices, -1)
    for adapter, rows in zip(adapters.tolist(), order.split(counts.tolist()), strict=False):
        if adapter >= 0:
            yield adapter, rows, [rank] * slices if ranks is None else ranks[:, adapter].tolist()


def _matrix(weights: Tensor, adapter: int) -> Tensor:
    return weights[adapter, 0] if weights.dim() == 4 else weights[adapter]
