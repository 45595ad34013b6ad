"""`quantize_fp8` in PyTorch, for any device."""

import torch

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gemm.gated.torch import gated, live
from tilewright.ops.gemm.quantize.calls import LARGEST_CODE, LEAST_SCALE, QuantizeCall, group_length


@serves_every_call
def quantize(call: QuantizeCall) -> None:
    if not group_length(call):
        call.scales.fill_(LEAST_SCALE)
        return
    x = live(call.x, call.live_rows)
    if call.activation is not None:
        x = gated(x, call.activation)
    groups = x.float().unflatten(1, (call.scales.shape[1], group_length(call)))
    largest = groups.abs().amax(2)
    # On a GPU, torch would multiply by the reciprocal of a plain number.
    scales = (largest / largest.new_full((), LARGEST_CODE)).clamp_min_(LEAST_SCALE)
    if call.power_of_two:
        raised = (scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000
        scales = torch.where(scales.isfinite(), raised.view(torch.float32), scales)
    codes = (groups / scales[..., None]).flatten(1).to(call.codes.dtype)
    if call.scatter is None:
        call.codes[: len(x)], call.scales[: len(x)] = codes, scales
        return
    targets = call.scatter[: len(x)].long()
    rows, copies = ((targets >= 0) & (targets < len(call.codes))).nonzero(as_tuple=True)
    call.codes.view(torch.uint8)[targets[rows, copies]] = codes.view(torch.uint8)[rows]
    call.scales[targets[rows, copies]] = scales[rows]
