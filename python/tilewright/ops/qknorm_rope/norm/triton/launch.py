"""`rms_norm` in Triton: one launch, with no scratch memory."""

from tilewright._runtime.backend import Launch, do_nothing, tensors_in
from tilewright._runtime.triton_support import grid, have_aligned_rows, on_device, require_triton
from tilewright.ops.qknorm_rope.norm.calls import NormCall
from tilewright.ops.qknorm_rope.norm.triton.kernels import normalise_rows

_COLUMNS = 2048


def rms_norm(call: NormCall) -> Launch[NormCall]:
    require_triton(call.x.device)
    if not call.x.numel():
        return do_nothing
    rows, width = call.x.shape
    run = normalise_rows[grid(rows, width)]
    residual_strides = (0, 0) if call.residual is None else call.residual.stride()
    fixed = (
        *(width, *call.x.stride(), *call.weight.stride(), *residual_strides, *call.out.stride()),
        *(_COLUMNS, have_aligned_rows(*tensors_in(call))),
    )

    def launch(call: NormCall) -> None:
        run(*call[:4], float(call.eps), float(call.weight_offset), *fixed)

    return on_device(call.x.device, launch)
