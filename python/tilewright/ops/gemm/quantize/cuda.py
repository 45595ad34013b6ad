"""`quantize_fp8` on Hopper: csrc/gemm/cuda/quantize.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors, require_hopper
from tilewright.ops.gemm.quantize.calls import QuantizeCall, group_length

_MAX_COUNT = 2**31 - 2**16  # the kernel rounds counts up in 32 bits


def quantize(call: QuantizeCall) -> Launch[QuantizeCall]:
    require_hopper(call.x.device)
    if not call.scales.numel():
        return do_nothing
    if (count := max(call.scales.numel(), call.x.shape[1])) > _MAX_COUNT:
        raise Declined(f"it counts in 32 bits, and needs {count}")
    plan = {"length": group_length(call), "in_vectors": in_vectors([call.x, call.codes], 8)}
    return binding.bind("gemm", "quantize", call, call.x.device, **plan)
