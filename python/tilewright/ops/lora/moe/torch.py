"""The experts' ops in plain PyTorch: two fp32 matrix products per group and slice, on any device.

The plan update never reads from the device. The op reads back which groups are in use.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.lora import torch as dense
from tilewright.ops.lora.moe.calls import Apply, Update, layout_of, sort_of
from tilewright.ops.lora.table import TOKENS_FIELD


@serves_every_call
def update(call: Update) -> None:
    tokens = min(len(call.ids), len(call.topk_ids))
    adapters = _in_range(call.ids[:tokens, None].long(), call.max_loras)
    experts = call.topk_ids[:tokens].long()
    if call.adapter_enabled is not None:
        adapters = torch.where(_look_up(call.adapter_enabled, adapters) == 0, -1, adapters)
    if call.expert_map is not None:
        experts = _look_up(call.expert_map, experts)
    experts = _in_range(experts, call.num_experts)
    live = (adapters >= 0) & (experts >= 0)
    sort = sort_of(call)
    sort.ids.copy_(torch.where(live, adapters * call.num_experts + experts, -1).flatten())
    dense.lora_plan_update(sort)(sort)


@serves_every_call
def apply(call: Apply) -> None:
    rank, slices = call.a[0].shape[2], len(call.a)
    if call.writes_nothing():
        return
    ranks = torch.full([call.max_loras], rank, device="cpu") if call.ranks is None else call.ranks
    true_ranks = ranks.clamp(0, rank).expand(slices, -1).T.tolist()
    inputs, outputs = call.per_pair(), call.outputs()
    matrices = list(zip(map(call.per_expert, call.a), map(call.per_expert, call.b), strict=True))
    for adapter, expert, pairs in _groups(call):
        x = inputs[pairs].float()
        scale = call.scale if call.scales is None else call.scales[adapter]
        weights = 1.0 if call.topk_weights is None else call.topk_weights[pairs][:, None]
        for y, (a, b), rank in zip(outputs, matrices, true_ranks[adapter], strict=True):
            if rank or not call.accumulate:
                hidden = x @ a[adapter, expert, :rank].float().T * scale * weights
                delta = hidden @ b[adapter, expert, :, :rank].float().T
                y[pairs] = (y[pairs] + delta if call.accumulate else delta).to(y.dtype)


def _in_range(indices: Tensor, limit: int) -> Tensor:
    return torch.where((indices >= 0) & (indices < limit), indices, -1)


def _look_up(values: Tensor, indices: Tensor) -> Tensor:
    """-1 for an index that is out of range."""
    return torch.cat([values, values.new_full([1], -1)])[_in_range(indices, len(values))].long()


def _groups(call: Apply) -> Iterator[tuple[int, int, tuple[Tensor, Tensor]]]:
    """Each adapter and expert in use, with the tokens and the choices of its pairs."""
    served = min(int(call.table[TOKENS_FIELD]), call.pairs)
    groups, order = call.table.narrow(0, layout_of(call).ids, served).sort(stable=True)
    groups, counts = groups.unique_consecutive(return_counts=True)
    for group, pairs in zip(groups.tolist(), order.split(counts.tolist()), strict=False):
        if group >= 0:
            adapter, expert = divmod(group, call.num_experts)
            yield adapter, expert, (pairs // call.top_k, pairs % call.top_k)
