"""The first step of a layer on Hopper: csrc/gemm/cuda/experts_rows.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Launch, in_vectors, tma_supports
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.cuda_limits import require_32_bits
from tilewright.ops.gemm.experts.calls import DispatchCall, ExpertsCall, Start
from tilewright.ops.gemm.routing.cuda import require_sortable

# From so many choices for each expert on, the first product gains more from sorted rows than they
# cost. By the bytes of a weight.
_SPREAD_ROWS = {1: 32, 2: 128}


def choose_start(call: ExpertsCall) -> Start:
    x = call.x
    if x.itemsize == 1 or not x.numel() or x.shape[1] % BLOCK or not in_vectors([x], 8):
        return Start.SORT
    is_many = call.topk_ids.numel() >= _SPREAD_ROWS[call.down.itemsize] * len(call.down)
    if is_many or not tma_supports(x):  # such as one row that is broadcast
        return Start.SORT_AND_SPREAD
    return Start.SORT if x.dtype == call.down.dtype else Start.SORT_AND_QUANTIZE


def dispatch(call: DispatchCall) -> Launch[DispatchCall]:
    require_sortable(call.topk_ids, call.offsets, call.expert_map)
    require_32_bits(call.x.numel() // BLOCK, call.x.shape[1])
    groups = call.x.shape[1] // BLOCK
    return binding.bind("gemm", "dispatch_tokens", call, call.x.device, groups_in_row=groups)
