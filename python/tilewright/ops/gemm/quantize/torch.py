"""`quantize_fp8` in PyTorch, for any device."""

import torch

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm.quantize.calls import LARGEST_CODE, LEAST_SCALE, QuantizeCall, group_length


@serves_every_call
def quantize(call: QuantizeCall) -> None:
    if not call.x.numel():
        call.scales.fill_(LEAST_SCALE)
        return
    groups = call.x.float().unflatten(1, (-1, group_length(call)))
    largest = groups.abs().amax(2)
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    scales = (largest / largest.new_full((), LARGEST_CODE)).clamp_min_(LEAST_SCALE)
    if call.power_of_two:
        raised = (scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scales = torch.where(scales.isfinite(), raised.view(torch.float32), scales)
    call.codes.copy_((groups / scales[..., None]).flatten(1))
    call.scales.copy_(scales)
