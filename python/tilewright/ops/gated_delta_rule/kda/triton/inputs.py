"""How the KDA kernels read gates and states. `../../triton/inputs.py` has the conventions."""

import triton
import triton.language as tl

from tilewright.ops.gated_delta_rule.triton.inputs import log_decay, state_pointers


@triton.jit
def channel_log_decay(raw, a_log, dt_bias, lower_bound, BOUNDED: tl.constexpr):
    if BOUNDED:
        gates = lower_bound * tl.sigmoid(tl.exp(a_log) * (raw + dt_bias))
    else:
        gates = log_decay(raw, a_log, dt_bias)
    return gates


@triton.jit
def state_tile(state, key, value, key_dim, value_dim, key_step, value_step, VECTORS: tl.constexpr):
    """`state_pointers`, with one mask for the tile."""
    tile, is_key, is_value = state_pointers(
        state, key, value, key_dim, value_dim, key_step, value_step, VECTORS
    )
    return tile, is_key[:, None] & is_value[None, :]
