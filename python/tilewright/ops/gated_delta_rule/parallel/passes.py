"""A rank's two passes over its pieces, as ops that take a `Chunk` which has been validated.

The first finds the map `S -> Phi @ S + P` by which each piece acts on its state. Its call has no
initial state, and its `o` is left alone. The maps go to `final_state`, which is contiguous fp32
[N, HV, V + K, K]: the columns of P, then those of Phi. The second is a prefill.
"""

from collections.abc import Mapping
from functools import partial

import torch

from tilewright._runtime.backend import Backend, Launch
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.cuda import launch as cuda


class Passes:
    """`cuda` finds both parts of a map at once. The other back ends run their prefills twice."""

    def __init__(self, prefill: Op[Chunk], schema: str) -> None:
        def op(name: str, backends: Mapping[str, Backend[Chunk]]) -> Op[Chunk]:
            return Op(
                f"{prefill.name}_{name}",
                Chunk,
                schema,
                family="gated_delta_rule",
                backends=backends,
                validate=lambda *_: None,
            )

        twice = {name: partial(_in_two_passes, each) for name, each in prefill.backends.items()}
        uncut = partial(cuda.chunk_gated_delta_rule, may_cut=False)
        self.prefill = prefill
        self.maps = op("maps", {**twice, "cuda": cuda.maps})
        self.outputs = op("pieces", {**prefill.backends, "cuda": uncut})


def _in_two_passes(prefill: Backend[Chunk], call: Chunk) -> Launch[Chunk]:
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
