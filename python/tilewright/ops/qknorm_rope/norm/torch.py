"""`rms_norm` in PyTorch, for any device."""

from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.qknorm_rope.norm.calls import NormCall


@serves_every_call
def rms_norm(call: NormCall) -> None:
    x = call.x if call.residual is None else call.residual.add_(call.x)
    call.out.copy_(normalised(x, call.weight, call.eps, call.weight_offset))


def normalised(x: Tensor, weight: Tensor, eps: float, weight_offset: float) -> Tensor:
    """Along the last axis, in fp32."""
    wide = x.float().contiguous()  # so that the order of the sum does not follow the strides
    inverse_rms = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return wide * inverse_rms * (weight.float() + weight_offset)
