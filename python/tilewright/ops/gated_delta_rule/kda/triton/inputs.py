"""How the KDA kernels read states. `../../triton/inputs.py` has the conventions."""

import triton
import triton.language as tl

from tilewright.ops.gated_delta_rule.triton.inputs import state_pointers


@triton.jit
def state_tile(state, key, value, key_dim, value_dim, key_step, value_step, VECTORS: tl.constexpr):
    """`state_pointers`, with one mask for the tile."""
    tile, is_key, is_value = state_pointers(
        state, key, value, key_dim, value_dim, key_step, value_step, VECTORS
    )
    return tile, is_key[:, None] & is_value[None, :]
