"""From the public arguments of the delta rule or of KDA to a call. Only KDA has a lower bound."""

from typing import Any

from torch import Tensor

from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import fla
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.defaults import final_states, output_and_scale
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan, packing_of

_Operands = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None, float | None]
_Decay = tuple[Tensor | None, Tensor | None, float | None]
_MaybePacking = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


def prefill_call(
    op: str,
    operands: _Operands,
    decay: _Decay,
    flags: tuple[bool, bool, bool],
    state_indices: Tensor | None,
    null_index: int,
    initial_state: Tensor | None,
    output_final_state: bool,
    cu_seqlens: Tensor | None,
    plan: GatedDeltaPlan | None,
    fla_keywords: fla.Keywords,
) -> Chunk:
    q, k, v, g, beta, out, scale = operands
    A_log, dt_bias, lower_bound = decay
    use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first = flags
    o, scale = output_and_scale(op, q, k, v, out, scale)
    if fla_keywords:
        A_log, dt_bias, state_v_first = fla.translate(
            op, fla_keywords, g, A_log, dt_bias, state_v_first
        )
        lower_bound = None if fla.gates_are_final(fla_keywords, A_log) else lower_bound
    packing: _MaybePacking = (cu_seqlens, None, None, None, None)
    if plan is not None:
        packing = packing_of(op, plan, "q", q.shape[1])
    final_state = final_states(op, output_final_state, q, v, packing[0], state_v_first)
    return Chunk(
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
        lower_bound,
    )


def decode(
    op: Op[Recurrent],
    operands: _Operands,
    decay: _Decay,
    flags: tuple[bool, bool, bool],
    state_indices: Tensor | None,
    null_index: int,
    state: Tensor | None,
    backend: str | None,
    fla_keywords: fla.Keywords,
) -> Any:
    """Runs the op, and returns what the public function does."""
    q, k, v, g, beta, out, scale = operands
    A_log, dt_bias, lower_bound = decay
    use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, state_v_first = flags
    o, scale = output_and_scale(op.name, q, k, v, out, scale)
    if fla_keywords:
        A_log, dt_bias, state_v_first = fla.translate(
            op.name, fla_keywords, g, A_log, dt_bias, state_v_first
        )
        lower_bound = None if fla.gates_are_final(fla_keywords, A_log) else lower_bound
        state = fla.state_to_write(op.name, fla_keywords, q, v, state, state_indices, state_v_first)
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
        state,  # type: ignore[arg-type]  # validation refuses None
        lower_bound,
        fla_keywords.get("initial_state"),
    )
    op(call, backend)
    return fla.decode_result(fla_keywords, o, state) if fla_keywords else o
