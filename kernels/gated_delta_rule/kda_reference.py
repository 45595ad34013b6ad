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


def kda(
    g: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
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
    return reference.gated_delta_rule(g=g, rule=token_by_token, **others)
