"""Keeps the operands of an fp16 prefill within fp16's range.

Each travels as fp16 values and an fp32 `size`, a power of two that multiplies its products. Keys
have lengths near 1, and new values take on the true lengths instead, which makes them `writes`:
amounts of state, which compare from token to token.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import round_to, widen
from tilewright.ops.gated_delta_rule.triton.stages import state_mma

_MAX_OPERAND = tl.constexpr(2.0**15)


@triton.jit
def size_of(magnitude):
    """The next power of two above it, from 2^-100 to 2^120.

    NaN unless it is finite: the largest size would round all that shares it to plausible zeros.
    """
    exponent = (magnitude.to(tl.int32, bitcast=True) >> 23) + 1
    size = (tl.minimum(tl.maximum(exponent, 27), 247) << 23).to(tl.float32, bitcast=True)
    return size + 0 * magnitude


@triton.jit
def unit_rows(tile):
    """Rows whose absolute values add up to less than 1, and their sizes."""
    sizes = size_of(tl.sum(tl.abs(tile), 1))
    return divided_rows(tile, sizes), sizes


@triton.jit
def divided_rows(tile, sizes):
    return round_to(widen(tile) * (1 / sizes)[:, None], tile.dtype)


@triton.jit
def sized_state_pass(state, w, w_sizes, u, u_sizes, keys, to_end, decay):
    """The next state, then this one as an operand and its size, then the writes in fp32."""
    operand, size = _operand(state)
    recalled = size * state_mma(w, operand, None)
    writes = u_sizes[:, None] * widen(u) - w_sizes[:, None] * recalled
    decayed, decayed_size = _operand(to_end[:, None] * writes)
    state = decay * state + decayed_size * state_mma(tl.trans(keys), decayed, None)
    return state, operand, size, writes


@triton.jit
def sized_output(q, q_factors, scores, score_sizes, state, writes):
    """The outputs, before the scale. `q_factors` have the size of `state`."""
    operand, size = _operand(writes)
    written = (size * score_sizes)[:, None] * tl.dot(scores, operand)
    return q_factors[:, None] * state_mma(q, state, None) + written


@triton.jit
def _operand(tile):
    size = size_of(tl.max(tl.abs(tile))) / _MAX_OPERAND
    return round_to(tile * (1 / size), tl.float16), size
