"""The stages of the chunked rule in PyTorch, on fp32 tensors [chunks, HV, 64, ...].

Take a chunk that starts from the state S, and let G be the running sum of g within it. Token i
writes `outer(k_i, n_i)` to the state, and these new values n solve a triangular system:

    (I + A) n = beta * (v - exp(G) * k @ S)      A_ij = beta_i * exp(G_i - G_j) * k_i . k_j, j < i

So `n = u - w @ S`, where neither u nor w depends on S: only the state pass goes chunk by chunk.
Rows past the end of a sequence hold zeros, in g and beta too, and so change nothing.
"""

import torch
from torch import Tensor

from tilewright.gated_delta_rule._tables import LEAST_LOG_DECAY


def gate_sums(g: Tensor) -> Tensor:
    """G, in fp64: differences of fp32 sums would lose the small gates that follow a large one."""
    return g.clamp_min(LEAST_LOG_DECAY).double().cumsum(-1)


def scaled_kkt(k: Tensor, beta: Tensor, sums: Tensor) -> Tensor:
    """A."""
    return (beta[..., None] * _decays(sums) * (k @ k.mT)).tril(-1)


def solve(system: Tensor) -> Tensor:
    """The inverse of I + A."""
    identity = torch.eye(system.shape[-1], dtype=system.dtype, device=system.device)
    return torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)


def w_and_u(
    inverse: Tensor, k: Tensor, v: Tensor, beta: Tensor, sums: Tensor
) -> tuple[Tensor, Tensor]:
    weights = inverse * beta[..., None, :]
    return weights @ (k * _exp(sums)[..., None]), weights @ v


def state_pass(
    k: Tensor, w: Tensor, u: Tensor, sums: Tensor, owners: Tensor, running: Tensor
) -> tuple[Tensor, Tensor]:
    """The state that each chunk starts from, and its new values.

    Chunk c advances row `owners[c]` of `running` [rows, HV, K, V], in place.
    """
    whole = sums[..., -1:]
    decays, keys = _exp(whole)[..., None], (k * _exp(whole - sums)[..., None]).mT
    states, new_values = [], []
    for chunk, owner in enumerate(owners[:, None]):
        states.append(running.index_select(0, owner))
        new_values.append(u[chunk] - w[chunk] @ states[-1])
        running.index_copy_(0, owner, decays[chunk] * states[-1] + keys[chunk] @ new_values[-1])
    return torch.cat(states), torch.cat(new_values)


def output(q: Tensor, k: Tensor, new_values: Tensor, states: Tensor, sums: Tensor) -> Tensor:
    """The outputs, before the scale."""
    return _exp(sums)[..., None] * (q @ states) + (_decays(sums) * (q @ k.mT)).tril() @ new_values


def _decays(sums: Tensor) -> Tensor:
    """exp(G_i - G_j) on and below the diagonal, and 1 above it."""
    return _exp((sums[..., :, None] - sums[..., None, :]).tril())


def _exp(sums: Tensor) -> Tensor:
    return sums.float().exp()
