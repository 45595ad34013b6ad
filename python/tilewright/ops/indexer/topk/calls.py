"""The top-k's arguments as back ends get them, in the registered op's order."""

from typing import NamedTuple

import torch
from torch import Tensor


class TopK(NamedTuple):
    q: Tensor
    q_scale: Tensor | None
    head_weights: Tensor
    k_cache: Tensor
    k_scale_cache: Tensor | None
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor | None
    top_k: int
    indices: Tensor
    return_slots: bool = False


def row_bounds(call: TopK) -> Tensor:
    """`cu_seqlens_q`, or what its absence stands for."""
    if call.cu_seqlens_q is not None:
        return call.cu_seqlens_q
    sequences = call.block_table.shape[0]
    return torch.arange(sequences + 1, device=call.q.device) * (len(call.q) // max(sequences, 1))
