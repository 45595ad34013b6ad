"""`gated_activation` on Hopper: csrc/gemm/cuda/experts_gate.cu."""

from tilewright._runtime import binding
from tilewright._runtime.backend import Launch, do_nothing, require_hopper
from tilewright.ops.gemm.cuda_limits import require_32_bits, require_vectors
from tilewright.ops.gemm.gated.calls import GatedCall


def gated_activation(call: GatedCall) -> Launch[GatedCall]:
    require_hopper(call.x.device)
    if not call.out.numel():
        return do_nothing
    require_vectors(x=call.x, out=call.out)
    require_32_bits(call.out.numel() // 8)
    return binding.bind("gemm", "gated_activation", call, call.x.device)
