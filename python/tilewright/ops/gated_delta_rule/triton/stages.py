"""The stages of the chunked rule in Triton, on the tiles of one chunk and one head.

`../stages.py` has the algebra. MMAs take their operands in the inputs' dtype, except the
solve's, which take tf32. For fp32 inputs each MMA is three in tf32, nearly as exact as fp32.
"""

import torch
import triton
import triton.language as tl

from tilewright._runtime.triton_support import dot, round_to, widen
from tilewright.ops.gated_delta_rule import tables

CHUNK = tl.constexpr(tables.CHUNK)
_LEVELS = tl.constexpr(tables.CHUNK.bit_length() - 1)
_MIN_LOG_DECAY = tl.constexpr(-128.0)  # a decay of 0 in fp32, whose sums stay finite
_FULL_PRECISION = tl.constexpr("ieee" if torch.version.hip else "tf32x3")


@triton.jit
def mma(left, right, acc):
    """`acc + left @ right` in fp32. `acc` may be None."""
    if left.dtype == tl.float32:
        result = tl.dot(left, right, acc, input_precision=_FULL_PRECISION)
    else:
        result = dot(left, right, acc)
    return result


@triton.jit
def state_mma(left, right, acc):
    """`mma`, where one side of `left` runs along the keys.

    For 256 keys the wgmma descriptors outgrow the uniform registers, and the code that ptxas then
    writes faults. Transposed, the MMA has too few rows for wgmma, and takes mma instead.
    """
    if left.shape[0] > 128 or left.shape[1] > 128:
        result = tl.trans(mma(tl.trans(right), tl.trans(left), None))
        if acc is not None:
            result += acc
    else:
        result = mma(left, right, acc)
    return result


@triton.jit
def one_token(state, q, k, v, g, beta):
    """The rule itself, on an fp32 tile [K, V]: the next state, and the outputs before the scale."""
    return write_and_read(state * tl.exp(g), q, k, v, beta)


@triton.jit
def write_and_read(state, q, k, v, beta):
    """`one_token`, on a state that has had its decay."""
    new_values = beta * (v - tl.sum(k[:, None] * state, 0))
    state += k[:, None] * new_values[None, :]
    return state, tl.sum(q[:, None] * state, 0)


@triton.jit
def gate_sums(g):
    """The decays from the start to i, from j to i (0 for j > i), from j to the end, and in all.

    The sums are fp64, or their differences would lose the small gates after a large one.
    """
    rows = tl.arange(0, CHUNK)
    g = tl.where(g < _MIN_LOG_DECAY, _MIN_LOG_DECAY, g).to(tl.float64)
    sums, whole = tl.cumsum(g, 0), tl.sum(g, 0)
    spans = (sums[:, None] - sums[None, :]).to(tl.float32)
    between = tl.where(rows[:, None] >= rows[None, :], tl.exp(spans), 0.0)
    to_end = tl.exp((whole - sums).to(tl.float32))
    return tl.exp(sums.to(tl.float32)), between, to_end, tl.exp(whole.to(tl.float32))


@triton.jit
def scaled_kkt(kkt, beta, between):
    """A."""
    rows = tl.arange(0, CHUNK)
    return tl.where(rows[:, None] > rows[None, :], beta[:, None] * between * kkt, 0.0)


@triton.jit
def solve(system, FULL: tl.constexpr):
    """The inverse of I + A, from those of its diagonal blocks of 2, 4, 8 and so on.

    Blocks with inverses X and Y, joined by C, gain the corner `-Y @ C @ X`. Unlike a series in
    powers of A, this forms no large terms that have to cancel when keys are correlated.
    """
    rows = tl.arange(0, CHUNK)
    apart = rows[:, None] ^ rows[None, :]  # its top bit is the level at which i and j join
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -system, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.where(apart >> level == 1, system, 0.0)
        if FULL:
            inverse -= mma(mma(inverse, corners, None), inverse, None)
        else:
            blocks = _round_to_tf32(inverse)
            inverse -= tl.dot(_round_to_tf32(tl.dot(blocks, _round_to_tf32(corners))), blocks)
    return inverse


@triton.jit
def w_or_u(weights, rows):
    """`weights @ rows`. The weights are the inverse times the rows' factors, so rows stay exact.

    In 16 bits the weights are two terms: with correlated keys, the errors of one would add up.
    """
    leading = round_to(weights, rows.dtype)
    result = mma(leading, rows, None)
    if rows.dtype != tl.float32:
        result = mma(round_to(weights - widen(leading), rows.dtype), rows, result)
    return result


@triton.jit
def state_pass(state, w, u, keys, decay):
    """The next state, then this one and the new values as operands. `keys` come decayed."""
    operand = round_to(state, w.dtype)
    new_values = round_to(widen(u) - state_mma(w, operand, None), w.dtype)
    return state_mma(tl.trans(keys), new_values, decay * state), operand, new_values


@triton.jit
def output(q, q_factors, scores, state, new_values):
    """The outputs, before the scale. `scores` is `between * (q @ k.T)`."""
    return mma(scores, new_values, q_factors[:, None] * state_mma(q, state, None))


@triton.jit
def _round_to_tf32(x):
    """Tensor cores would cut the last bits off, which biases the result."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
