"""The arguments of the KDA ops: those of `../calls.py`, and then `lower_bound`.

All that is said there holds here, but that HV = H and the gates have other shapes:

    g  [B, T, H, K]      A_log  [H]      dt_bias  [H * K]

`rule` is the call as the family's helpers take it. They must not be asked to read those three.
"""

from typing import NamedTuple

from torch import Tensor

from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent


class KdaChunk(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    o: Tensor
    scale: float
    A_log: Tensor | None
    dt_bias: Tensor | None
    use_qk_l2norm_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    state_v_first: bool
    state_indices: Tensor | None
    null_index: int
    initial_state: Tensor | None
    pool: Tensor | None
    final_state: Tensor | None
    cu_seqlens: Tensor | None
    order: Tensor | None
    chunk_offsets: Tensor | None
    chunk_indices: Tensor | None
    sequence_count: Tensor | None
    lower_bound: float | None

    @property
    def rule(self) -> Chunk:
        return Chunk(*self[:-1])


class KdaRecurrent(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor
    o: Tensor
    scale: float
    A_log: Tensor | None
    dt_bias: Tensor | None
    use_qk_l2norm_in_kernel: bool
    use_beta_sigmoid_in_kernel: bool
    state_v_first: bool
    state_indices: Tensor | None
    null_index: int
    state: Tensor
    lower_bound: float | None

    @property
    def rule(self) -> Recurrent:
        return Recurrent(*self[:-1])
