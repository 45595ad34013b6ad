"""The routing ops on Hopper: csrc/gemm/cuda/experts_sort.cu and experts_combine.cu."""

from torch import Tensor

from tilewright._runtime import binding
from tilewright._runtime.backend import Declined, Launch, do_nothing, require_hopper
from tilewright.ops.gemm.cuda_limits import require_32_bits, require_vectors
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

_MAX_EXPERTS = 1536  # shared memory holds a count of each for each warp


def sort_by_expert(call: SortCall) -> Launch[SortCall]:
    require_sortable(call.topk_ids, call.offsets, call.expert_map)
    return binding.bind("gemm", "sort_by_expert", call, call.topk_ids.device)


def require_sortable(topk_ids: Tensor, offsets: Tensor, expert_map: Tensor | None) -> None:
    require_hopper(topk_ids.device)
    if (experts := len(offsets) - 1) > _MAX_EXPERTS:
        raise Declined(f"it takes up to {_MAX_EXPERTS} experts, not {experts}")
    require_32_bits(topk_ids.numel(), 0 if expert_map is None else len(expert_map))


def combine_experts(call: CombineCall) -> Launch[CombineCall]:
    require_hopper(call.parts.device)
    if not call.out.numel():
        return do_nothing
    if len(call.parts):
        require_vectors(parts=call.parts)
    require_vectors(out=call.out)
    require_32_bits(*call.parts.shape, *call.places.shape)
    return binding.bind("gemm", "combine_experts", call, call.parts.device)
