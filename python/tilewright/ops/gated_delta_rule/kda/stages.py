"""The stages that a decay for each channel changes, on fp32 tensors [chunks, H, 64, ...].

The algebra is that of `../stages.py`, with exp(G) inside each product over the channels:

    A_ij = beta_i * sum(k_i * exp(G_i - G_j) * k_j), j < i

To make that a matrix product, the decay must split into a factor of i and one of j, and exp(G_i)
times exp(-G_j) overflows. So it splits at a pivot between the two tokens, where both are at most 1.
At level l, a chunk is cut into blocks of two halves of 2^l tokens, each with a pivot in its middle.
One product then serves all pairs that lie across a pivot, and each pair does so at one level.

No sum of gates is ever subtracted from another, so small gates survive beside large ones.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.gated_delta_rule.tables import CHUNK

LEVELS = CHUNK.bit_length() - 1


def since_start(g: Tensor) -> Tensor:
    """The decay up to each token, its own gate included."""
    return g.cumsum(-2).exp()


def to_end(g: Tensor) -> Tensor:
    """The decay by the gates after each token."""
    return since_start(F.pad(g[..., 1:, :], (0, 0, 0, 1)).flip(-2)).flip(-2)


def decayed_products(q: Tensor, k: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The decayed `q @ k.T` for j <= i, and `k @ k.T` for j < i. All else is 0."""
    qkt = (q * k).sum(-1).diag_embed()
    kkt = torch.zeros_like(qkt)
    for level in range(LEVELS):
        blocks = (-1, 2, 1 << level)
        (_, late_q), (early_k, late_k), (early_g, late_g) = (
            x.unflatten(-2, blocks).unbind(-3) for x in (q, k, g)
        )
        from_pivot, columns = since_start(late_g), (to_end(early_g) * early_k).mT
        for products, rows in ((qkt, late_q), (kkt, late_k)):
            # [..., a row's half, its place, a column's half, its place, their block]
            diagonal = products.unflatten(-1, blocks).unflatten(-4, blocks).diagonal(0, -6, -3)
            diagonal[..., 1, :, 0, :, :] = ((from_pivot * rows) @ columns).movedim(-3, -1)
    return qkt, kkt
