"""The delta rule's ops. docs/gated_delta_rule.md states their shapes, roundings and limits."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import ascend, validate
from tilewright.ops.gated_delta_rule import torch as pytorch
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.cuda import launch as cuda
from tilewright.ops.gated_delta_rule.entry import decode, prefill_call
from tilewright.ops.gated_delta_rule.parallel import rank
from tilewright.ops.gated_delta_rule.parallel.api import ops_over
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan

if TYPE_CHECKING:
    from tilewright.ops.gated_delta_rule.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gated_delta_rule.triton.launch")

_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) o, float scale, "
    "Tensor? A_log, Tensor? dt_bias, bool use_qk_l2norm_in_kernel, "
    "bool use_beta_sigmoid_in_kernel, bool state_v_first, Tensor? state_indices, int null_index"
)
CHUNK_SCHEMA = (
    f"{_SHARED}, Tensor? initial_state, Tensor(b!)? pool, Tensor(c!)? final_state, "
    "Tensor? cu_seqlens, Tensor? order, Tensor? chunk_offsets, Tensor? chunk_indices, "
    "Tensor? sequence_count"
)
RECURRENT_SCHEMA = f"{_SHARED}, Tensor(b!) state"
RECURRENT_ADDED = ["Tensor? initial_state=None"]

CHUNK = Op(
    "chunk_gated_delta_rule",
    Chunk,
    CHUNK_SCHEMA,
    family="gated_delta_rule",
    backends={
        "cuda": cuda.chunk_gated_delta_rule,
        "triton": triton.chunk_gated_delta_rule,
        "ascend": ascend.chunk_gated_delta_rule,
        "torch": pytorch.chunk_gated_delta_rule,
    },
    pools=("pool",),
    validate=validate.chunk,
    check_indices=validate.chunk_indices,
)
PARALLEL = ops_over(CHUNK, CHUNK_SCHEMA)
RECURRENT = Op(
    "recurrent_gated_delta_rule",
    Recurrent,
    RECURRENT_SCHEMA,
    added=RECURRENT_ADDED,
    family="gated_delta_rule",
    backends={
        "cuda": cuda.recurrent_gated_delta_rule,
        "triton": triton.recurrent_gated_delta_rule,
        "ascend": ascend.recurrent_gated_delta_rule,
        "torch": pytorch.recurrent_gated_delta_rule,
    },
    pools=("state",),
    validate=validate.recurrent,
    check_indices=validate.state_indices,
)


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: Tensor | None = None,
    plan: GatedDeltaPlan | None = None,
    state_v_first: bool = False,
    state_indices: Tensor | None = None,
    null_index: int = -1,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    backend: str | None = None,
    **fla_keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Prefill. Returns the outputs [B, T, HV, V] and, if asked for, the fp32 final states.

    For each value head and token, `S = exp(g) * S`, then `S += outer(k, beta * (v - S.T @ k))`,
    then `o = scale * S.T @ q`. `q` and `k` are [B, T, H, K], and `g` and `beta` are [B, T, HV].

    With `plan` or `cu_seqlens`, B is 1 and sequences are packed. With `state_indices`,
    `initial_state` is a pool whose rows are updated in place. With `group`, each rank passes its
    own consecutive piece of every sequence. Other keywords are flash-linear-attention's.
    """
    call = prefill_call(
        CHUNK.name,
        (q, k, v, g, beta, out, scale),
        (A_log, dt_bias, None),
        (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first),
        *(state_indices, null_index, initial_state, output_final_state, cu_seqlens, plan),
        fla_keywords,
    )
    if group is None:
        CHUNK(call, backend)
    else:
        rank.run(CHUNK, PARALLEL, call, group, backend)
    return call.o, call.final_state


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None = None,
    *,
    scale: float | None = None,
    state_indices: Tensor | None = None,
    null_index: int = -1,
    state_v_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    **fla_keywords: Any,
) -> Any:
    """Decode: the rule of `chunk_gated_delta_rule` for a few tokens, updating `state` in place.

    Sequence b owns row b of `state`, or row `state_indices[b]`. An index of -1 or `null_index`
    gives zeros. Returns the outputs [B, T, HV, V].

    Other keywords are flash-linear-attention's. With its `initial_state` or `output_final_state` in
    place of `state`, nothing is updated, and the result is a pair like the prefill's.
    """
    return decode(
        RECURRENT,
        (q, k, v, g, beta, out, scale),
        (A_log, dt_bias, None),
        (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first),
        *(state_indices, null_index, state, backend),
        fla_keywords,
    )
