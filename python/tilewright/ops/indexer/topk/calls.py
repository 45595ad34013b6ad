"""The top-k's arguments as back ends get them, in the registered op's order."""

from typing import NamedTuple

from torch import Tensor


class TopK(NamedTuple):
    q: Tensor
    q_scale: Tensor
    head_weights: Tensor
    k_cache: Tensor
    k_scale_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    cu_seqlens_q: Tensor
    top_k: int
    indices: Tensor
