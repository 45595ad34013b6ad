"""Takes states through the maps of passes.py, one after another."""

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined, Launch, do_nothing, require_hopper
from tilewright._runtime.binding import bind, count_sms
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule.cuda.limits import DIM

_WITHOUT_FP64 = ("mps", "npu")
_GROUP_COLUMNS = 8


class Chain(NamedTuple):
    """All are fp32, and contiguous in their last two axes. C is V, or V + K to compose maps."""

    maps: Tensor  # [N, steps, HV, V + K, K]
    start: Tensor  # [N, HV, C, K]
    states: Tensor  # [N, steps, HV, C, K], for what each step leaves


def _on_cuda(call: Chain) -> Launch[Chain]:
    device = call.maps.device
    require_hopper(device)
    if call.maps.shape[3:] != (2 * DIM, DIM):
        raise Declined(f"it takes K = V = {DIM}")
    if not call.states.numel():
        return do_nothing
    # Each block reads all of Phi, so there are no more of them than SMs.
    groups = -(-call.start.shape[:3].numel() // (_GROUP_COLUMNS * count_sms(device)))
    groups = min(1 << (groups - 1).bit_length(), DIM // _GROUP_COLUMNS)
    return bind("gated_delta_rule", "chain", call, device, groups=groups)


def _on_torch(call: Chain) -> None:
    """An fp32 product would follow torch's matmul precision, and so might round to TF32."""
    maps, state, states = call
    wide = torch.float32 if maps.device.type in _WITHOUT_FP64 else torch.float64
    value_dim = maps.shape[3] - maps.shape[4]
    with torch.autocast(maps.device.type, enabled=False):
        for step, each in enumerate(maps.unbind(1)):
            carried = state.to(wide) @ each[:, :, value_dim:].to(wide)
            carried[:, :, :value_dim] += each[:, :, :value_dim]
            state = states[:, step].copy_(carried)


CHAIN = Op(
    "chain_gated_delta_rule_maps",
    Chain,
    "Tensor maps, Tensor start, Tensor(a!) states",
    family="gated_delta_rule",
    backends={"cuda": _on_cuda, "torch": lambda _: _on_torch},
    validate=lambda *_: None,
)


def chain(maps: Tensor, start: Tensor, backend: str | None, out: Tensor | None = None) -> Tensor:
    """Returns the `states` of a `Chain`."""
    if out is None:
        out = start.new_empty(*maps.shape[:2], *start.shape[1:])
    CHAIN(Chain(maps, start, out), backend if backend in (None, "cuda") else "torch")
    return out
