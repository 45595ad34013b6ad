"""`rms_norm` on Hopper: csrc/qknorm_rope/cuda/rms_norm.cu."""

from tilewright._runtime.backend import (
    Declined,
    Launch,
    do_nothing,
    in_vectors,
    require_hopper,
    tensors_in,
)
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.qknorm_rope.norm.calls import NormCall

_MAX_WIDTH = 1 << 30  # the kernel counts columns in 32 bits
_BYTES_OF_AN_SM = 228 << 10


def rms_norm(call: NormCall) -> Launch[NormCall]:
    require_hopper(call.x.device)
    if not call.x.numel():
        return do_nothing
    rows, width = call.x.shape
    if width > _MAX_WIDTH:
        raise Declined(f"it takes rows of up to {_MAX_WIDTH} values, not {width}")
    return bind(
        "qknorm_rope",
        "rms_norm",
        call,
        call.x.device,
        vectorised=in_vectors(tensors_in(call), 8),
        reserved_bytes=_reserved_bytes(rows, count_sms(call.x.device)),
    )


def _reserved_bytes(rows: int, sms: int) -> int:
    """Enough that no SM takes more than its share of a few rows.

    They start while a GEMM still runs, and would crowd onto the first SMs that it leaves.
    """
    share = -(-rows // sms)
    return _BYTES_OF_AN_SM // (share + 1) if share <= 2 else 0
