"""The delta net's ops. docs/gated_delta_net.md states their shapes, roundings and limits."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.backend import Deferred, is_capturing
from tilewright._runtime.checks import HALF_DTYPES, Checker, nonzero_eps
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import validate as rule
from tilewright.ops.gated_delta_rule.net import ascend, validate
from tilewright.ops.gated_delta_rule.net import torch as pytorch
from tilewright.ops.gated_delta_rule.net.calls import Prefill, Step
from tilewright.ops.gated_delta_rule.net.cuda import prefill as cuda_prefill
from tilewright.ops.gated_delta_rule.net.cuda import step as cuda_step
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan, Packing, packing_of
from tilewright.ops.gated_delta_rule.tables import tables_of

if TYPE_CHECKING:
    from tilewright.ops.gated_delta_rule.net.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gated_delta_rule.net.triton.launch")

_SHARED = (
    "Tensor qkv, Tensor z, Tensor g, Tensor beta, Tensor conv_weight, Tensor? conv_bias, "
    "Tensor A_log, Tensor dt_bias, Tensor norm_weight, Tensor(a!) conv_state, Tensor(b!) state, "
    "Tensor state_indices, Tensor(c!) o, float eps, str gate_activation, int null_index"
)

STEP = Op(
    "gated_delta_step",
    Step,
    f"{_SHARED}, Tensor? cu_seqlens, Tensor? num_accepted_tokens, Tensor(d!)? draft_records",
    family="gated_delta_rule",
    backends={
        "cuda": cuda_step.gated_delta_step,
        "triton": triton.gated_delta_step,
        "ascend": ascend.gated_delta_step,
        "torch": pytorch.gated_delta_step,
    },
    pools=("conv_state", "state", "draft_records"),
    validate=validate.step,
    check_indices=validate.step_indices,
)
PREFILL = Op(
    "gated_delta_prefill",
    Prefill,
    f"{_SHARED}, Tensor? has_initial_state, Tensor? checkpoint_offsets, "
    "Tensor? checkpoint_indices, Tensor cu_seqlens, Tensor order, Tensor chunk_offsets, "
    "Tensor chunk_indices, Tensor sequence_count",
    family="gated_delta_rule",
    backends={
        "cuda": cuda_prefill.gated_delta_prefill,
        "triton": triton.gated_delta_prefill,
        "ascend": ascend.gated_delta_prefill,
        "torch": pytorch.gated_delta_prefill,
    },
    pools=("conv_state", "state"),
    validate=validate.prefill,
    check_indices=validate.prefill_indices,
)


def gated_delta_step(
    qkv: Tensor,
    z: Tensor,
    g: Tensor,
    beta: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    draft_records: Tensor | None = None,
    conv_bias: Tensor | None = None,
    eps: float = 1e-6,
    gate_activation: str = "silu",
    null_index: int = -1,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Decode: a gated delta net from its input projections to its output projection.

    It runs the causal convolution and SiLU on `qkv` [T, C], the rule with raw gates and normed q
    and k, and then `rms_norm(o) * norm_weight * activation(z)`, which it returns as [T, HV, V].
    Sequence n updates row `state_indices[n]` of `conv_state` and of `state` in place.

    With `cu_seqlens` and `state_indices` [N, S], a sequence has up to S draft tokens. It starts
    from row `[n, num_accepted_tokens[n] - 1]`, and token t leaves its state in row `[n, t]`.

    With `draft_records`, fp32 [rows, S - 1, H K + HV V + HV], a sequence needs only one row. Its
    first token leaves its state there, and the others leave records. The next step replays those
    that were accepted, even if it has no token for the sequence.
    """
    o = _output_like(z) if out is None else out
    call = Step(
        qkv,
        z,
        g,
        beta,
        conv_weight,
        conv_bias,
        A_log,
        dt_bias,
        norm_weight,
        conv_state,
        state,
        state_indices,
        o,
        nonzero_eps(eps),
        gate_activation,
        null_index,
        cu_seqlens,
        num_accepted_tokens,
        draft_records,
    )
    STEP(call, backend)
    return o


def gated_delta_prefill(
    qkv: Tensor,
    z: Tensor,
    g: Tensor,
    beta: Tensor,
    conv_weight: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    norm_weight: Tensor,
    conv_state: Tensor,
    state: Tensor,
    state_indices: Tensor,
    *,
    plan: GatedDeltaPlan | None = None,
    cu_seqlens: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    conv_bias: Tensor | None = None,
    eps: float = 1e-6,
    gate_activation: str = "silu",
    null_index: int = -1,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Prefill: the layer of `gated_delta_step`, for the packed sequences of `plan`.

    Where `has_initial_state` is false, a sequence starts from zeros. After `checkpoint_offsets[n]`
    tokens, a multiple of 64, sequence n also leaves both states in row `checkpoint_indices[n]`.

    `cu_seqlens`, on the device, may stand in for `plan`. Then each call makes its own tables.
    """
    o = _output_like(z) if out is None else out
    call = Prefill(
        qkv,
        z,
        g,
        beta,
        conv_weight,
        conv_bias,
        A_log,
        dt_bias,
        norm_weight,
        conv_state,
        state,
        state_indices,
        o,
        nonzero_eps(eps),
        gate_activation,
        null_index,
        has_initial_state,
        checkpoint_offsets,
        checkpoint_indices,
        *_packing(plan, cu_seqlens, qkv),
    )
    PREFILL(call, backend)
    return o


def _packing(plan: GatedDeltaPlan | None, cu_seqlens: Tensor | None, qkv: Tensor) -> Packing:
    if plan is None and cu_seqlens is not None:
        return _tables_of(cu_seqlens, qkv)
    tokens = qkv.shape[0] if isinstance(qkv, Tensor) and qkv.dim() == 2 else None
    return packing_of(PREFILL.name, plan, "qkv", tokens)


def _tables_of(cu_seqlens: Tensor, qkv: Tensor) -> Packing:
    """It reads nothing back. Bounds that stray or decrease are made to stay within `qkv`."""
    check = Checker(PREFILL.name)
    check.tensor("qkv", qkv, ["T", "C"], (*HALF_DTYPES, torch.float32))
    rule.bounds(check, cu_seqlens)
    if modes.check_indices and not (torch.compiler.is_compiling() or is_capturing(cu_seqlens)):
        rule.bound_values(check, cu_seqlens, len(qkv))
    bounds = cu_seqlens.clamp(0, len(qkv)).cummax(0).values.int()
    return *tables_of(bounds, len(qkv)), bounds.new_full([1], len(bounds) - 1)


def _output_like(z: Tensor) -> Tensor:
    """This runs ahead of validation, so it passes a bad `z` on, to be refused there."""
    if not (isinstance(z, Tensor) and z.layout == torch.strided):
        return z
    return torch.empty_like(z, memory_format=torch.contiguous_format)
