"""What the gated delta rule must compute, in fp64. Nothing here works in place.

`token_by_token` is the definition. `chunk_by_chunk` is the same function, fast enough for long
sequences. Both take q and k [..., T, K], v [..., T, V], g and beta [..., T] and states [..., K, V],
and return the outputs, before the scale, and the last states.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

Rule = Callable[..., tuple[Tensor, Tensor]]


def token_by_token(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    o = torch.empty_like(v)
    for t in range(v.shape[-2]):
        query, key, value = (x[..., t, None, :] for x in (q, k, v))
        state = g[..., t, None, None].exp() * state
        state = state + key.mT * (beta[..., t, None, None] * (value - key @ state))
        o[..., t, None, :] = query @ state
    return o, state


def chunk_by_chunk(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, size: int = 200
) -> tuple[Tensor, Tensor]:
    """Chunks are of another size than the kernels', so that the two share no boundary's fault."""
    o = torch.empty_like(v)
    g, beta = g.clamp_min(-1000)[..., None], beta[..., None]  # exp(-1000) is 0 even in fp64
    for start in range(0, v.shape[-2], size):
        rows = slice(start, start + size)
        queries, keys, values, gates, betas = (x[..., rows, :] for x in (q, k, v, g, beta))
        sums = gates.cumsum(-2)
        between, since_start = (sums - sums.mT).exp().tril(), sums.exp()
        written = torch.linalg.solve_triangular(
            betas * between * (keys @ keys.mT),
            betas * (values - since_start * (keys @ state)),
            upper=False,
            unitriangular=True,
        )
        o[..., rows, :] = since_start * (queries @ state) + between * (queries @ keys.mT) @ written
        state = since_start[..., -1:, :] * state + keys.mT * between[..., -1:, :] @ written
    return o, state


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    bounds: Sequence[int] | None = None,
    state_indices: Tensor | None = None,
    state_v_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    rule: Rule = token_by_token,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """The outputs and each sequence's final state, before any rounding. Padding gets zeros."""
    q, k, v, g, beta = (x.to(dtype) for x in (q, k, v, g, beta))
    if use_qk_l2norm_in_kernel:
        q, k = l2_norm(q), l2_norm(k)
    if A_log is not None and dt_bias is not None:
        g = -A_log.to(dtype).exp() * F.softplus(g + dt_bias.to(dtype), threshold=40)
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid()
    heads, key_dim, value_dim = v.shape[2], q.shape[3], v.shape[3]
    q, k = (x.repeat_interleave(heads // max(x.shape[2], 1), dim=2) for x in (q, k))
    inputs = [x.transpose(1, 2) for x in (q, k, v, g, beta)]

    sequences = len(v) if bounds is None else len(bounds) - 1
    start = v.new_zeros(sequences, heads, key_dim, value_dim)
    live = v.new_ones(sequences, 1, 1, 1, dtype=torch.bool)
    if state is not None:
        state = state.mT if state_v_first else state
        if state_indices is None:
            start = state.to(dtype)
        else:
            found = (state_indices >= 0) & (state_indices < len(state))
            start[found] = state[state_indices[found]].to(dtype)
            live = found.view(-1, 1, 1, 1)

    if bounds is None:
        o, final = rule(*inputs, start)
        o = o.where(live, 0)
    else:
        o, final = torch.zeros_like(inputs[2]), torch.empty_like(start)
        for n, (first, end) in enumerate(pairwise(bounds)):
            own = [x[0, :, first:end] for x in inputs]
            outputs, final[n] = rule(*own, start[n])
            o[0, :, first:end] = outputs.where(live[n], 0)
    final = final.where(live, 0)
    scale = max(key_dim, 1) ** -0.5 if scale is None else scale
    return scale * o.transpose(1, 2), final.mT if state_v_first else final


def l2_norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
