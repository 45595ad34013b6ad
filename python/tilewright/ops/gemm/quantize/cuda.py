"""`quantize_fp8` on Hopper: csrc/gemm/cuda/quantize.cu and experts_rows.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Launch, do_nothing, in_vectors, require_hopper
from tilewright.ops.gemm.cuda_limits import require_32_bits, require_vectors
from tilewright.ops.gemm.quantize.calls import QuantizeCall, count_groups, group_length, is_plain


def quantize(call: QuantizeCall) -> Launch[QuantizeCall]:
    require_hopper(call.x.device)
    if not (count := count_groups(call)):
        return do_nothing
    require_32_bits(count, call.x.shape[1], len(call.codes))
    plan = {"groups_in_row": call.scales.shape[1]}
    if not is_plain(call):
        require_vectors(x=call.x, codes=call.codes)
        return binding.bind("gemm", "quantize_for_experts", call, call.x.device, **plan)
    plan |= {"length": group_length(call), "in_vectors": in_vectors([call.x, call.codes], 8)}
    return binding.bind("gemm", "quantize", call, call.x.device, **plan)
