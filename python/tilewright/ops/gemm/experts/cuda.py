"""The first step of a layer on Hopper: csrc/gemm/cuda/experts_rows.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Launch, in_vectors
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.cuda_limits import require_32_bits
from tilewright.ops.gemm.experts.calls import DispatchCall, ExpertsCall
from tilewright.ops.gemm.routing.cuda import require_sortable

# In one launch, a warp takes this many values of a token, and compares its pairs with all others.
_WARP_VALUES, _FEW_PAIRS = 4 * BLOCK, 1024
_MAX_VALUES_TIMES_PAIRS = 2**28


def can_dispatch(call: ExpertsCall) -> bool:
    """Or else the first product gathers its rows, which is slower."""
    x = call.x
    if not x.numel():
        return False
    return x.itemsize == 2 and x.shape[1] % BLOCK == 0 and in_vectors([x], 8)


def dispatch(call: DispatchCall) -> Launch[DispatchCall]:
    require_sortable(call.topk_ids, call.offsets, call.expert_map)
    require_32_bits(call.x.numel() // BLOCK, call.x.shape[1])
    pairs, hidden = call.codes.shape
    is_few = pairs <= _FEW_PAIRS and call.x.numel() * pairs <= _MAX_VALUES_TIMES_PAIRS
    plan = {"groups_in_row": hidden // BLOCK, "is_one_launch": is_few and not hidden % _WARP_VALUES}
    return binding.bind("gemm", "dispatch_tokens", call, call.x.device, **plan)
