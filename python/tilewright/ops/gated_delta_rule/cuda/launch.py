"""The delta rule on Hopper: plans a call for the kernels in csrc/gated_delta_rule/cuda."""

from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors
from tilewright._runtime.binding import bind, count_sms
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent, on_a_copy
from tilewright.ops.gated_delta_rule.cuda import config
from tilewright.ops.gated_delta_rule.cuda.limits import (
    can_map,
    require_counts,
    require_operands,
    require_tma,
    require_vectors,
)


def chunk_gated_delta_rule(call: Chunk, *, may_cut: bool = True) -> Launch[Chunk]:
    require_served(call)
    if not call.v.shape[2] or not call.q.shape[0]:
        return do_nothing
    require_tma(call.q, call.k, call.v, call.o)
    schedule = config.choose(
        call.q.shape[0] * call.q.shape[1],
        call.sequences,
        call.v.shape[2],
        longest=call.q.shape[1],
        may_cut=may_cut,
        in_order=call.cu_seqlens is None or call.order is not None,
        num_sms=count_sms(call.q.device),
        batch_invariant=modes.batch_invariant,
    )
    return bind(
        "gated_delta_rule",
        "prefill",
        call,
        call.q.device,
        schedule=schedule,
        state_is_mapped=can_map(call.state),
        final_is_mapped=can_map(call.final_state),
    )


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    require_served(call)
    if call.initial_state is not None and not _is_read_as_it_lies(call.initial_state, call):
        return on_a_copy(recurrent_gated_delta_rule, call)
    if not call.v.numel():
        return do_nothing
    if not (in_vectors([call.state], 4) or in_vectors([call.state.mT], 4)):
        raise Declined("it needs a state with one contiguous axis, aligned to 16 bytes")
    return bind("gated_delta_rule", "decode", call, call.q.device)


def _is_read_as_it_lies(initial: Tensor, call: Recurrent) -> bool:
    alike = initial.dtype == call.state.dtype and initial.stride() == call.state.stride()
    return alike and call.v.numel() > 0 and in_vectors([initial], 4)


def require_served(call: Chunk | Recurrent) -> None:
    batches, tokens, heads, value_dim = call.v.shape
    require_operands(call.q, call.q.shape[3], value_dim)
    require_vectors(q=call.q, k=call.k, v=call.v, out=call.o)
    states = max(call.sequences, 0 if call.state is None else call.state.shape[0])
    require_counts(batches * tokens, states * heads)
