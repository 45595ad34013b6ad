"""The arguments of the delta rule's ops as back ends get them, in the registered ops' order.

Tensors, all with any strides
    q, k          [B, T, H, K]   bf16, fp16 or fp32; K and V are 0 to 256
    v, o          [B, T, HV, V]  the dtype of q; value head j reads key head j // (HV // H)
    g, beta       [B, T, HV]     each fp32 or the dtype of q
    A_log, dt_bias  [HV]         both or neither; each fp32 or the dtype of q
    states        [rows, HV, K, V], or [rows, HV, V, K] if `state_v_first`; fp32, bf16 or fp16
    final_state   as the states, with N rows; always fp32
    state_indices [N], cu_seqlens [N + 1]   int32 or int64

Any size may be 0. With K = 0, `o` is zeros. With T = 0, `final_state` is still written.

Kimi delta attention
    HV = H, `g` is [B, T, H, K], and `dt_bias` [H * K]. Only its ops have a `lower_bound`.

Sequences
    Without `cu_seqlens` there are N = B sequences of T tokens. With it B is 1. Each bound is
    clamped to [0, T], and sequence n is the tokens from bound n up to bound n + 1, or none if that
    is smaller. Tokens before bound 0, and from bound N on, get zeros in `o`, and their inputs, NaN
    included, have no effect. If bounds decrease, sequences may overlap: the results are then
    unspecified, but nothing outside the tensors is touched.

    An empty sequence keeps its state: its `final_state` is its initial state, or zeros.

The plan
    `order`, `chunk_offsets`, `chunk_indices` and `sequence_count` come together, and only from a
    plan: see `tables.py`. `cu_seqlens` is then the plan's, and rises from 0. All five are
    contiguous int32. Their shapes follow from T and N, and a launch must decide by nothing more.

    In a replay they hold the start of the tables of another update, whose own count of sequences is
    in `sequence_count` [1]. So bounds may end before T or after it, and sequences from that count
    on are empty padding. If the count exceeds N, `order` is of no use, and `chunk_indices` may name
    sequences from N on.

States
    A chunk call has at most one of `initial_state`, which is only read, and `pool`, which comes
    with `state_indices`. Its `state` is whichever it has, and None means zeros. Sequence n starts
    from row n, or from row `state_indices[n]`. Its last state goes to row n of `final_state`, if
    there is one, and also to its row of `pool`, if there is one, rounded to the pool's dtype.

    A recurrent call always writes `state` back, with or without indices, rounding once at the end.
    If it has an `initial_state`, which goes with no indices, it reads that and not `state`.

    An index that is `null_index`, -1 or otherwise out of range makes its sequence padding: it gets
    zeros in `o` and in `final_state`, its inputs have no effect, and no row of the pool is read or
    written.

Aliasing
    `o` may be the very same view as `v`, so a back end must be done with a value of `v` before it
    writes that value of `o`. Nothing else that is written overlaps another argument.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tilewright._runtime.backend import Launch

L2_NORM_EPS = 1e-6


class Chunk(NamedTuple):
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
    lower_bound: float | None = None

    @property
    def state(self) -> Tensor | None:
        return self.initial_state if self.pool is None else self.pool

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


class Recurrent(NamedTuple):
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
    lower_bound: float | None = None
    initial_state: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.q.shape[0]


def on_a_copy(
    prepare: Callable[[Recurrent], Launch[Recurrent]], call: Recurrent
) -> Launch[Recurrent]:
    """The launch of a call with an `initial_state`, for a kernel that can only work in place."""
    run = prepare(call._replace(initial_state=None))

    def launch(call: Recurrent) -> None:
        assert call.initial_state is not None
        call.state.copy_(call.initial_state)
        run(call._replace(initial_state=None))

    return launch


def write_zeros(call: Any) -> None:
    """The launch for any call of the family whose outputs are all zeros."""
    call.o.zero_()
