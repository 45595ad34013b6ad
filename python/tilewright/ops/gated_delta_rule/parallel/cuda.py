"""Context parallel on Hopper, where one pass finds both parts of a map."""

from tilewright._runtime.backend import Declined, Launch, do_nothing, require_hopper
from tilewright._runtime.binding import bind
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.cuda.launch import chunk_gated_delta_rule, require_served
from tilewright.ops.gated_delta_rule.cuda.limits import DIM, require_tma
from tilewright.ops.gated_delta_rule.parallel.calls import Chain


def maps(call: Chunk) -> Launch[Chunk]:
    require_served(call)
    if not call.v.shape[2] or not call.sequences:
        return do_nothing
    require_tma(call.q, call.k, call.v, call.o)
    return bind("gated_delta_rule", "maps", call, call.q.device)


def chain(call: Chain) -> Launch[Chain]:
    device = call.maps.device
    require_hopper(device)
    if call.maps.shape[3:] != (2 * DIM, DIM):
        raise Declined(f"it takes K = V = {DIM}")
    if not call.states.numel():
        return do_nothing
    return bind("gated_delta_rule", "chain", call, device)


def outputs(call: Chunk) -> Launch[Chunk]:
    return chunk_gated_delta_rule(call, may_cut=False)
