"""The delta rule in PyTorch, in fp32, for any device. It reads nothing back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gated_delta_rule import pool, stages, windows
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent


@serves_every_call
def chunk_gated_delta_rule(call: Chunk) -> None:
    if 0 not in call.v.shape[2:]:
        pool.write(call, advance(call, pool.read(call)))


def advance(call: Chunk, starts: Tensor, watch: windows.Watch | None = None) -> Tensor:
    """Writes the outputs, and returns what becomes of the states `starts` [N, HV, K, V]."""
    running = F.pad(starts, (0, 0) * 3 + (0, 1))  # padding goes to the spare row

    def finish(window: windows.Window) -> Tensor:
        q, k, w, u, decays, owners = window[:6]
        states, new_values = stages.state_pass(k, w, u, decays, owners, running)
        if watch:
            watch(window, states)
        return call.scale * stages.output(q, k, new_values, states, decays)

    windows.write_outputs(call, finish)
    return running[:-1]


@serves_every_call
def recurrent_gated_delta_rule(call: Recurrent) -> None:
    if 0 in call.v.shape[2:]:
        return
    q, k, v, g, beta = windows.activate(call, *call[:5])
    token_by_token(call, q, k, v, g[..., None], beta)


def token_by_token(call: Recurrent, *activated: Tensor) -> None:
    """Writes the outputs and the states. `g` has a last axis of 1 or K."""
    q, k, v, g, beta = activated
    states, o = pool.read(call), torch.empty_like(v)
    for t in range(v.shape[1]):
        token = q[:, t], k[:, t], v[:, t], g[:, t], beta[:, t]
        o[:, t] = call.scale * stages.one_token(*token, states)
    call.o.copy_(o.where(pool.live(call)[:, None, None, None], 0))
    pool.write(call, states)
