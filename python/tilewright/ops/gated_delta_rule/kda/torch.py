"""Kimi delta attention in PyTorch, in fp32, for any device. It reads nothing back."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gated_delta_rule import pool, windows
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.kda import stages
from tilewright.ops.gated_delta_rule.stages import solve
from tilewright.ops.gated_delta_rule.torch import token_by_token


@serves_every_call
def chunk_kda(call: Chunk) -> None:
    """Padding goes to one spare row after the states."""
    if 0 in call.v.shape[2:]:
        return
    running = F.pad(pool.read(call), (0, 0) * 3 + (0, 1))

    def run(rows: list[Tensor], owners: Tensor, *_: object) -> Tensor:
        q, k, v, g, beta = rows
        return call.scale * _run_chunks(q, k, v, g, beta[..., None], owners, running)

    windows.walk(call, partial(_activate, call), run)
    pool.write(call, running[:-1])


@serves_every_call
def recurrent_kda(call: Recurrent) -> None:
    if 0 in call.v.shape[2:]:
        return
    token_by_token(call, *_activate(call, *call[:5]))


def _run_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, owners: Tensor, running: Tensor
) -> Tensor:
    """The outputs, before the scale. Chunk c advances row `owners[c]` of `running`, in place."""
    scores, kkt = stages.decayed_products(q, k, g)
    since_start, weights = stages.since_start(g), solve(beta * kkt) * beta.mT
    w, u = weights @ (since_start * k), weights @ v
    q, keys, whole = since_start * q, (stages.to_end(g) * k).mT, since_start[..., -1:, :].mT
    outputs = []
    for chunk, owner in enumerate(owners[:, None]):
        state = running.index_select(0, owner)
        new_values = u[chunk] - w[chunk] @ state
        outputs.append(q[chunk] @ state + scores[chunk] @ new_values)
        running.index_copy_(0, owner, whole[chunk] * state + keys[chunk] @ new_values)
    return torch.cat(outputs)


def _activate(call: Chunk | Recurrent, *inputs: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, g and beta in fp32, as the rule takes them."""
    q, k, v, g, beta = windows.activate(call._replace(A_log=None), *inputs)
    if call.A_log is not None and call.dt_bias is not None:
        rate, g = call.A_log.float().exp()[:, None], g + call.dt_bias.float().view(g.shape[2:])
        bound = call.lower_bound
        g = -rate * F.softplus(g) if bound is None else bound * (rate * g).sigmoid()
    return q, k, v, g, beta
