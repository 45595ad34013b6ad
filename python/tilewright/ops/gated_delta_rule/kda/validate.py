"""What the KDA ops accept. All but the gates is the delta rule's to judge."""

import torch

from tilewright._runtime.checks import Checker
from tilewright.ops.gated_delta_rule import validate
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent


def chunk(check: Checker, call: Chunk) -> None:
    _gates(check, call)
    validate.chunk(check, call._replace(g=call.beta, A_log=None, dt_bias=None))


def recurrent(check: Checker, call: Recurrent) -> None:
    _gates(check, call)
    validate.recurrent(check, call._replace(g=call.beta, A_log=None, dt_bias=None))


def _gates(check: Checker, call: Chunk | Recurrent) -> None:
    """Once `beta` has passed here, it can stand in for the delta rule's `g`."""
    validate.operands(check, call.q, call.k, call.v)
    heads, key_dim = call.q.shape[2:]
    if call.v.shape[2] != heads:
        check.wrong_value("the heads of v", f"the {heads} of q", call.v.shape[2])
    same_or_fp32 = (call.q.dtype, torch.float32)
    check.tensor("g", call.g, call.q.shape, same_or_fp32)
    check.tensor("beta", call.beta, call.q.shape[:3], same_or_fp32)
    validate.both_or_neither(check, call, same_or_fp32, A_log=heads, dt_bias=heads * key_dim)
    if call.lower_bound is not None:
        check.number("lower_bound", call.lower_bound)
        if isinstance(call.lower_bound, int | float) and call.lower_bound >= 0:
            check.wrong_value("lower_bound", "negative", call.lower_bound)
        if call.A_log is None:
            check.wrong_value("A_log", "given with lower_bound", None)
