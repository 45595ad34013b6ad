"""The stages of the chunked rule in PyTorch, on fp32 tensors [chunks, HV, 64, ...].

Take a chunk that starts from the state S, and let G be the running sum of g within it. Token i
writes `outer(k_i, n_i)` to the state, and these new values n solve a triangular system:

    (I + A) n = beta * (v - exp(G) * k @ S)      A_ij = beta_i * exp(G_i - G_j) * k_i . k_j, j < i

So `n = u - w @ S`, where neither u nor w depends on S: only the state pass goes chunk by chunk.
Rows past the end of a sequence hold zeros, in g and beta too, and so change nothing.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.gated_delta_rule.calls import L2_NORM_EPS


class Decays(NamedTuple):
    since_start: Tensor
    """[..., 64, 1]: exp(G_i)."""

    between: Tensor
    """[..., 64, 64]: exp(G_i - G_j) for j <= i, and 0 above the diagonal."""


def l2_norm(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


def log_decay(raw: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    return -a_log.float().exp() * F.softplus(raw + dt_bias.float())


def one_token(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor) -> Tensor:
    """The rule itself: advances `states` [..., K, V] in place. The outputs are before the scale.

    `g` is [..., 1], or [..., K] for a decay for each key channel.
    """
    key = k[..., None, :]
    states *= g[..., None].exp()
    states.addcmul_(key.mT, beta[..., None, None] * (v[..., None, :] - key @ states))
    return (q[..., None, :] @ states)[..., 0, :]


def gate_sums(g: Tensor) -> Decays:
    """Each span has its own sum, as G_i - G_j would lose the small gates after a large one."""
    spans = g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2)
    return Decays(g.cumsum(-1).exp()[..., None], spans.exp().tril())


def scaled_kkt(k: Tensor, beta: Tensor, decays: Decays) -> Tensor:
    """A."""
    return (beta[..., None] * decays.between * (k @ k.mT)).tril(-1)


def solve(system: Tensor) -> Tensor:
    """The inverse of I + A."""
    identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
    return torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)


def w_and_u(
    inverse: Tensor, k: Tensor, v: Tensor, beta: Tensor, decays: Decays
) -> tuple[Tensor, Tensor]:
    weights = inverse * beta[..., None, :]
    return weights @ (decays.since_start * k), weights @ v


def state_pass(
    k: Tensor, w: Tensor, u: Tensor, decays: Decays, owners: Tensor, running: Tensor
) -> tuple[Tensor, Tensor]:
    """The state that each chunk starts from, and its new values.

    Chunk c advances row `owners[c]` of `running` [rows, HV, K, V], in place.
    """
    whole, keys = decays.since_start[..., -1:, :], k.mT * decays.between[..., -1:, :]
    states, new_values = [], []
    for chunk, owner in enumerate(owners[:, None]):
        states.append(running.index_select(0, owner))
        new_values.append(u[chunk] - w[chunk] @ states[-1])
        running.index_copy_(0, owner, whole[chunk] * states[-1] + keys[chunk] @ new_values[-1])
    return torch.cat(states), torch.cat(new_values)


def output(q: Tensor, k: Tensor, new_values: Tensor, states: Tensor, decays: Decays) -> Tensor:
    """The outputs, before the scale."""
    return decays.since_start * (q @ states) + (decays.between * (q @ k.mT)) @ new_values
