"""The ops of Kimi delta attention. docs/kda.md states their shapes, roundings and limits."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import api as rule
from tilewright.ops.gated_delta_rule import validate as validate_rule
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.entry import decode, prefill_call
from tilewright.ops.gated_delta_rule.kda import cuda, validate
from tilewright.ops.gated_delta_rule.kda import torch as pytorch
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan

if TYPE_CHECKING:
    from tilewright.ops.gated_delta_rule.kda.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gated_delta_rule.kda.triton.launch")

CHUNK = Op(
    "chunk_kda",
    Chunk,
    f"{rule.CHUNK_SCHEMA}, float? lower_bound",
    family="gated_delta_rule",
    backends={"cuda": cuda.chunk_kda, "triton": triton.chunk_kda, "torch": pytorch.chunk_kda},
    pools=("pool",),
    validate=validate.chunk,
    check_indices=validate_rule.chunk_indices,
)
RECURRENT = Op(
    "recurrent_kda",
    Recurrent,
    f"{rule.RECURRENT_SCHEMA}, float? lower_bound",
    added=rule.RECURRENT_ADDED,
    family="gated_delta_rule",
    backends={
        "cuda": rule.RECURRENT.backends["cuda"],
        "triton": rule.RECURRENT.backends["triton"],
        "torch": pytorch.recurrent_kda,
    },
    pools=("state",),
    validate=validate.recurrent,
    check_indices=validate_rule.state_indices,
)


def chunk_kda(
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
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    group: None = None,
    backend: str | None = None,
    **fla_keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Prefill: `chunk_gated_delta_rule` with a decay for each key channel, and no `group`.

    `g` is [B, T, H, K], `A_log` [H] and `dt_bias` [H * K]. With `lower_bound`, the log of the decay
    is `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`.
    """
    if group is not None:
        expected = "None, as context parallel is not implemented for this op"
        Checker(CHUNK.name).wrong_value("group", expected, f"a {type(group).__name__}")
    call = prefill_call(
        CHUNK.name,
        (q, k, v, g, beta, out, scale),
        (A_log, dt_bias, lower_bound),
        (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first),
        *(state_indices, null_index, initial_state, output_final_state, cu_seqlens, plan),
        fla_keywords,
    )
    CHUNK(call, backend)
    return call.o, call.final_state


def recurrent_kda(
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
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    **fla_keywords: Any,
) -> Any:
    """Decode: `recurrent_gated_delta_rule` with the gates of `chunk_kda`."""
    return decode(
        RECURRENT,
        (q, k, v, g, beta, out, scale),
        (A_log, dt_bias, lower_bound),
        (use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first),
        *(state_indices, null_index, state, backend),
        fla_keywords,
    )
