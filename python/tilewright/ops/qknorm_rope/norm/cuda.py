"""`rms_norm` on Hopper: csrc/qknorm_rope/cuda/rms_norm.cu."""

from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tensors_in,
)
from tilewright._runtime.binding import bind
from tilewright.ops.qknorm_rope.norm.calls import NormCall

_MAX_WIDTH = 1 << 30  # the kernel counts columns in 32 bits


def rms_norm(call: NormCall) -> Launch[NormCall]:
    require_hopper(call.x.device)
    if not call.x.numel():
        return do_nothing
    width = call.x.shape[1]
    if width > _MAX_WIDTH:
        raise Declined(f"it takes rows of up to {_MAX_WIDTH} values, not {width}")
    vectorised = in_vectors(tensors_in(call), 8)
    return bind("qknorm_rope", "rms_norm", call, call.x.device, vectorised=vectorised)
