"""Context parallel on any other back end: its prefill twice for the maps, and PyTorch to chain."""

import torch

from tilewright._runtime.backend import Backend, Launch
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.parallel.calls import Chain

_WITHOUT_FP64 = ("mps", "npu")


def maps(prefill: Backend[Chunk], call: Chunk) -> Launch[Chunk]:
    launches = [prefill(each) for each in _passes(call)]

    def launch(call: Chunk) -> None:
        for run, each in zip(launches, _passes(call), strict=True):
            run(each)

    return launch


def _passes(call: Chunk) -> tuple[Chunk, Chunk]:
    """P is what becomes of zeros, and Phi what becomes of the identity if every value is zero."""
    assert call.final_state is not None
    key_dim = call.q.shape[3]
    p, phi = call.final_state.split([call.v.shape[3], key_dim], dim=2)
    zeros = call.v.new_zeros(*call.v.shape[:3], key_dim)
    identity = torch.eye(key_dim, dtype=torch.float32, device=zeros.device).expand(phi.shape)
    return (
        call._replace(o=call.v.new_empty(call.v.shape), final_state=p),
        call._replace(v=zeros, o=zeros, initial_state=identity, final_state=phi),
    )


def chain(call: Chain) -> None:
    """An fp32 product would follow torch's matmul precision, and so might round to TF32."""
    maps, state, states = call
    wide = torch.float32 if maps.device.type in _WITHOUT_FP64 else torch.float64
    value_dim = maps.shape[3] - maps.shape[4]
    with torch.autocast(maps.device.type, enabled=False):
        for step, each in enumerate(maps.unbind(1)):
            carried = state.to(wide) @ each[:, :, value_dim:].to(wide)
            carried[:, :, :value_dim] += each[:, :, :value_dim]
            state = states[:, step].copy_(carried)
