"""The delta rule's ops. docs/gated_delta_rule.md states their shapes, roundings and limits."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import ascend, context_parallel, validate
from tilewright.ops.gated_delta_rule import torch as pytorch
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.cuda import launch as cuda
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

CHUNK = Op(
    "chunk_gated_delta_rule",
    Chunk,
    f"{_SHARED}, Tensor? initial_state, Tensor(b!)? pool, Tensor(c!)? final_state, "
    "Tensor? cu_seqlens, Tensor? order, Tensor? chunk_offsets, Tensor? chunk_indices, "
    "Tensor? sequence_count",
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
RECURRENT = Op(
    "recurrent_gated_delta_rule",
    Recurrent,
    f"{_SHARED}, Tensor(b!) state",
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
) -> tuple[Tensor, Tensor | None]:
    """Prefill. Returns the outputs [B, T, HV, V] and, if asked for, the fp32 final states.

    For each value head and token, `S = exp(g) * S`, then `S += outer(k, beta * (v - S.T @ k))`,
    then `o = scale * S.T @ q`. `q` and `k` are [B, T, H, K], and `g` and `beta` are [B, T, HV].

    With `plan` or `cu_seqlens`, B is 1 and sequences are packed. With `state_indices`,
    `initial_state` is a pool whose rows are updated in place. With `group`, each rank passes its
    own consecutive piece of every sequence.
    """
    o, scale = _output_and_scale(CHUNK.name, q, k, v, out, scale)
    packing = (cu_seqlens, None, None, None, None) if plan is None else _packing(plan, q.shape[1])
    final_state = None
    if output_final_state is not False:
        Checker(CHUNK.name).flag("output_final_state", output_final_state)
        final_state = _new_states(q, v, packing[0], state_v_first)
    call = Chunk(
        q,
        k,
        v,
        g,
        beta,
        o,
        scale,
        A_log,
        dt_bias,
        use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel,
        state_v_first,
        state_indices,
        null_index,
        initial_state if state_indices is None else None,
        None if state_indices is None else initial_state,
        final_state,
        *packing,
    )
    if group is None:
        CHUNK(call, backend)
    else:
        context_parallel.run(CHUNK, call, group, backend)
    return o, final_state


def recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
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
) -> Tensor:
    """Decode: the rule of `chunk_gated_delta_rule` for a few tokens, updating `state` in place.

    Sequence b owns row b of `state`, or row `state_indices[b]`. An index of -1 or `null_index`
    gives zeros.
    """
    o, scale = _output_and_scale(RECURRENT.name, q, k, v, out, scale)
    call = Recurrent(
        q,
        k,
        v,
        g,
        beta,
        o,
        scale,
        A_log,
        dt_bias,
        use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel,
        state_v_first,
        state_indices,
        null_index,
        state,
    )
    RECURRENT(call, backend)
    return o


def _output_and_scale(
    op: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, scale: float | None
) -> tuple[Tensor, float]:
    """This runs on every call, ahead of validation, so it checks only what it relies on."""
    tensors = isinstance(q, Tensor) and isinstance(v, Tensor)
    if not (tensors and q.dim() == v.dim() == 4 and v.layout == torch.strided):
        validate.operands(Checker(op), q, k, v)
    if out is None:
        out = torch.empty_like(v, memory_format=torch.contiguous_format)
    if scale is None:
        return out, (q.shape[3] or 1) ** -0.5
    return out, scale


def _packing(plan: GatedDeltaPlan, tokens: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if not isinstance(plan, GatedDeltaPlan):
        Checker(CHUNK.name).wrong_type("plan", "a GatedDeltaPlan", type(plan).__name__)
    if tokens != plan.tokens:
        expected = f"{plan.tokens}, as in the plan's last update"
        Checker(CHUNK.name).wrong_value("the tokens of q", expected, tokens)
    return *plan.tables, plan.sequence_count


def _new_states(q: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> Tensor:
    sequences, _, heads, value_dim = v.shape
    if cu_seqlens is not None:
        if not (isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and cu_seqlens.shape[0]):
            validate.bounds(Checker(CHUNK.name), cu_seqlens)
        sequences = cu_seqlens.shape[0] - 1
    sizes = (value_dim, q.shape[3]) if v_first is True else (q.shape[3], value_dim)
    return v.new_empty((sequences, heads, *sizes), dtype=torch.float32)
