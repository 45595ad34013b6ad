"""One sequence across several ranks, on top of any back end's chunk op.

A piece of a sequence acts on the state as `S -> Phi @ S + P`. Each rank finds the map of its own
pieces, one all-gather shares the maps, and chaining them gives the state that enters each piece.
Maps are fp32 [N, HV, K, K + V]: Phi, then P.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import pool, validate
from tilewright.ops.gated_delta_rule.calls import Chunk

_WITHOUT_FP64 = ("mps", "npu")


def run(op: Op[Chunk], call: Chunk, group: "dist.ProcessGroup", backend: str | None) -> None:
    check = Checker(op.name)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        check.wrong_type("group", "a process group that holds this rank", type(group).__name__)
    if dist.get_world_size(group) == 1:
        op(call, backend)
        return
    validate.chunk(check, call)
    if modes.check_indices:
        validate.chunk_indices(check, call)

    own = torch.cat([transition(op, call, backend), offset(op, call, backend)], dim=-1)
    maps = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(maps, own, group=group)
    incoming, final = chain(maps, pool.read(call), dist.get_rank(group))
    correct(op, call, incoming, backend)
    pool.write(call, final)


def transition(op: Op[Chunk], call: Chunk, backend: str | None) -> Tensor:
    """Phi [N, HV, K, K]: what the pieces make of the identity when every value is zero."""
    key_dim = call.q.shape[3]
    zeros = call.v.new_zeros(*call.v.shape[:3], key_dim)
    identity = torch.eye(key_dim, dtype=torch.float32, device=zeros.device)
    identities = identity.expand(call.sequences, zeros.shape[2], -1, -1)
    return _final_states(op, call._replace(v=zeros, o=zeros), identities, backend)


def offset(op: Op[Chunk], call: Chunk, backend: str | None) -> Tensor:
    """P [N, HV, K, V]: what the pieces make of a state of zeros."""
    return _final_states(op, call._replace(o=call.v.new_empty(call.v.shape)), None, backend)


def chain(maps: list[Tensor], states: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The states that enter the pieces of `rank`, and those that leave the last rank's."""
    # An fp32 product would follow torch's matmul precision, and so might round to TF32.
    wide = torch.float32 if states.device.type in _WITHOUT_FP64 else torch.float64
    key_dim, incoming = states.shape[2], states
    with torch.autocast(states.device.type, enabled=False):
        for index, piece in enumerate(maps):
            if index == rank:
                incoming = states
            carried = piece[..., :key_dim].to(wide) @ states.to(wide)
            states = (carried + piece[..., key_dim:]).float()
    return incoming, states


def correct(op: Op[Chunk], call: Chunk, incoming: Tensor, backend: str | None) -> None:
    """Write the outputs, with Phi times the incoming state in every state of the pieces.

    Running the pieces from `incoming` does that with no per-chunk states in memory, and rounds the
    outputs once. `incoming` is overwritten.
    """
    rows = torch.arange(call.sequences, device=incoming.device).where(pool.live(call), -1)
    from_incoming = call._replace(
        state_v_first=False,
        state_indices=rows,
        null_index=-1,
        initial_state=None,
        pool=incoming,
        final_state=None,
    )
    op(from_incoming, backend)


def _final_states(op: Op[Chunk], call: Chunk, start: Tensor | None, backend: str | None) -> Tensor:
    shape = (call.sequences, call.v.shape[2], call.q.shape[3], call.v.shape[3])
    final = call.v.new_empty(shape, dtype=torch.float32)
    from_start = call._replace(
        state_v_first=False, state_indices=None, initial_state=start, pool=None, final_state=final
    )
    op(from_start, backend)
    return final
