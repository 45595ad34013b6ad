"""The routing ops in PyTorch, for any device."""

import torch
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall


@serves_every_call
def sort_by_expert(call: SortCall) -> None:
    experts, ids = len(call.offsets) - 1, call.topk_ids.flatten().long()
    if call.expert_map is not None:
        with_padding = torch.cat([call.expert_map, call.expert_map.new_full([1], -1)])
        ids = with_padding.long()[_below(ids, len(call.expert_map))]
    owners, order = _below(ids, experts).sort(stable=True)
    call.offsets.copy_(torch.searchsorted(owners, torch.arange(experts + 1, device=ids.device)))
    is_live, rows = owners < experts, torch.arange(len(ids), device=ids.device)
    call.gather.copy_(torch.where(is_live, order // max(call.topk_ids.shape[1], 1), -1))
    places = torch.empty_like(order).index_copy_(0, order, torch.where(is_live, rows, -1))
    call.places.copy_(places.view(call.places.shape))


def _below(indices: Tensor, limit: int) -> Tensor:
    """With `limit` itself for padding."""
    return torch.where((indices >= 0) & (indices < limit), indices, limit)


@serves_every_call
def combine_experts(call: CombineCall) -> None:
    sums = torch.zeros_like(call.out, dtype=torch.float32)
    for choice, places in enumerate(call.places.long().T):
        is_live = (places >= 0) & (places < len(call.parts))
        weights = 1 if call.weights is None else call.weights[is_live, choice, None]
        sums[is_live] += weights * call.parts[places[is_live]].float()
    call.out.copy_(sums)
