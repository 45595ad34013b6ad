"""The routing ops on Hopper: csrc/gemm/cuda/experts_sort.cu and experts_combine.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Declined, Launch, do_nothing, require_hopper
from tilewright.ops.gemm.cuda_limits import require_32_bits, require_vectors
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

_MAX_EXPERTS = 1536  # shared memory holds a count of each for each warp
_WARP_SIZE, _MAX_WARPS, _CLUSTER = 32, 32, 8
_MAX_PAIRS_OF_ONE_BLOCK = 2048


def sort_by_expert(call: SortCall) -> Launch[SortCall]:
    require_hopper(call.topk_ids.device)
    if (experts := len(call.offsets) - 1) > _MAX_EXPERTS:
        raise Declined(f"it takes up to {_MAX_EXPERTS} experts, not {experts}")
    pairs = len(call.gather)
    require_32_bits(pairs, 0 if call.expert_map is None else len(call.expert_map))
    blocks = 1 if pairs <= _MAX_PAIRS_OF_ONE_BLOCK else _CLUSTER
    runs = max(-(-pairs // (blocks * _WARP_SIZE)), 1)
    turns = -(-runs // _MAX_WARPS)
    plan = {"blocks": blocks, "warps": -(-runs // turns), "turns": turns}
    return binding.bind("gemm", "sort_by_expert", call, call.topk_ids.device, **plan)


def combine_experts(call: CombineCall) -> Launch[CombineCall]:
    require_hopper(call.parts.device)
    if not call.out.numel():
        return do_nothing
    if len(call.parts):
        require_vectors(parts=call.parts)
    require_vectors(out=call.out)
    require_32_bits(*call.parts.shape, *call.places.shape)
    return binding.bind("gemm", "combine_experts", call, call.parts.device)
