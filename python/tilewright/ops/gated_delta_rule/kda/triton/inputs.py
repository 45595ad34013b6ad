"""How the KDA kernels read gates and states. `../../triton/inputs.py` has the conventions."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import aligned, multiple_of
from tilewright.ops.gated_delta_rule.triton.inputs import log_decay


@triton.jit
def channel_log_decay(raw, a_log, dt_bias, lower_bound, BOUNDED: tl.constexpr):
    if BOUNDED:
        gates = lower_bound * tl.sigmoid(tl.exp(a_log) * (raw + dt_bias))
    else:
        gates = log_decay(raw, a_log, dt_bias)
    return gates


@triton.jit
def state_tile(state, key, value, key_dim, value_dim, key_step, value_step, VECTORS: tl.constexpr):
    """Pointers [keys, values] into one state, and their mask.

    VECTORS names the axis, "K" or "V", along which states are aligned runs of 8, if any.
    """
    key, value = key.to(tl.int64), value.to(tl.int64)
    if VECTORS == "K":
        key_dim = multiple_of(key_dim, 8)
        tile = aligned(state + value * value_step, True)[None, :] + key[:, None]
    elif VECTORS == "V":
        value_dim = multiple_of(value_dim, 8)
        tile = aligned(state + key * key_step, True)[:, None] + value[None, :]
    else:
        tile = state + key[:, None] * key_step + value[None, :] * value_step
    return tile, (key < key_dim)[:, None] & (value < value_dim)[None, :]
