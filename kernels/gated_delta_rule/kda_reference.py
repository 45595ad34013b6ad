"""What Kimi delta attention must compute: its definition, token by token, in fp64."""

from typing import Any

import torch
from torch import Tensor

from kernels.gated_delta_rule import reference


def token_by_token(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """A `reference.Rule` whose g is [..., T, K]."""
    o = torch.empty_like(v)
    for t in range(v.shape[-2]):
        query, key, value = (x[..., t, None, :] for x in (q, k, v))
        state = g[..., t, :, None].exp() * state
        state = state + key.mT * (beta[..., t, None, None] * (value - key @ state))
        o[..., t, None, :] = query @ state
    return o, state


def chunk_by_chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, size: int = 50
) -> tuple[Tensor, Tensor]:
    """The same function, fast enough for long sequences."""
    o = torch.empty_like(v)
    for start in range(0, v.shape[-2], size):
        rows = slice(start, start + size)
        queries, keys, values, gates, betas = (
            x[..., rows, :] for x in (q, k, v, g, beta[..., None])
        )
        sums = gates.cumsum(-2)
        since_start, between = sums.exp(), sums[..., :, None, :] - sums[..., None, :, :]
        seen = keys[..., None, :, :] * between.clamp_max(0).exp()  # each key, from each token
        written = torch.linalg.solve_triangular(
            betas * (seen @ keys[..., None])[..., 0],
            betas * (values - since_start * keys @ state),
            upper=False,
            unitriangular=True,
        )
        within = (seen @ queries[..., None])[..., 0].tril()
        o[..., rows, :] = since_start * queries @ state + within @ written
        state = since_start[..., -1, :, None] * state + seen[..., -1, :, :].mT @ written
    return o, state


def kda(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    rule: reference.Rule = token_by_token,
    **others: Any,
) -> tuple[Tensor, Tensor]:
    """The outputs and the final states. `others` are as in `reference.gated_delta_rule`."""
    g = g.double()
    if A_log is not None and dt_bias is not None:
        rate, raw = A_log.double().exp()[:, None], g + dt_bias.double().reshape(g.shape[2:])
        if lower_bound is None:
            g = -rate * raw.logaddexp(torch.zeros_like(raw))
        else:
            g = lower_bound / (1 + (-rate * raw).exp())
    return reference.gated_delta_rule(g=g, rule=rule, **others)
