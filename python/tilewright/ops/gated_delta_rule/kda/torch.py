"""Kimi delta attention in PyTorch, in fp32, for any device. It reads nothing back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gated_delta_rule import pool, windows
from tilewright.ops.gated_delta_rule.kda import stages
from tilewright.ops.gated_delta_rule.kda.calls import KdaChunk, KdaRecurrent
from tilewright.ops.gated_delta_rule.stages import solve


@serves_every_call
def chunk_kda(call: KdaChunk) -> None:
    """Padding goes to one spare row after the states, and to one after the outputs."""
    if 0 in call.v.shape[2:]:
        return
    batches, length, heads, value_dim = call.v.shape
    _, owners, tokens, present = windows._chunks(call.rule)
    running = F.pad(pool.read(call.rule), (0, 0) * 3 + (0, 1))
    o = call.o.new_zeros(batches * length + 1, heads, value_dim)
    window = max(1, (windows._WINDOW_ON_CPU if o.is_cpu else windows._WINDOW_ELSEWHERE) // heads)
    for start in range(0, len(owners), window):
        part = slice(start, start + window)
        places = tokens[part] // length, tokens[part] % length
        rows = _activate(call, *(x[places] for x in call[:5]))
        q, k, v, g, beta = (x.where(present[part, :, None, None], 0).transpose(1, 2) for x in rows)
        outputs = call.scale * _run_chunks(q, k, v, g, beta, owners[part], running)
        o[tokens[part].where(present[part], len(o) - 1)] = outputs.transpose(1, 2).to(o.dtype)
    call.o.copy_(o[:-1].view(call.o.shape))
    pool.write(call.rule, running[:-1])


@serves_every_call
def recurrent_kda(call: KdaRecurrent) -> None:
    if call.o.numel() == 0:
        return
    q, k, v, g, beta = (x[..., None, :] for x in _activate(call, *call[:5]))
    states, o = pool.read(call.rule), torch.empty_like(v)
    for t in range(v.shape[1]):
        states *= g[:, t].mT.exp()
        states.addcmul_(k[:, t].mT, beta[:, t] * (v[:, t] - k[:, t] @ states))
        o[:, t] = call.scale * (q[:, t] @ states)
    call.o.copy_(o[..., 0, :].where(pool.live(call.rule)[:, None, None, None], 0))
    pool.write(call.rule, states)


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


def _activate(call: KdaChunk | KdaRecurrent, *inputs: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, g and beta in fp32, as the rule takes them. beta gains a last axis of 1."""
    q, k, v, g, beta = windows.activate(call.rule._replace(A_log=None), *inputs)
    if call.A_log is not None and call.dt_bias is not None:
        rate, g = call.A_log.float().exp()[:, None], g + call.dt_bias.float().view(g.shape[2:])
        bound = call.lower_bound
        g = -rate * F.softplus(g) if bound is None else bound * (rate * g).sigmoid()
    return q, k, v, g, beta[..., None]
