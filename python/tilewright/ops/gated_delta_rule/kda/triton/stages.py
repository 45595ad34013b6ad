"""The decays of one chunk, on tiles [64, channels]. `../stages.py` has the levels and pivots.

Every sum of gates is an MMA with a mask of 0s and 1s. That spares a scan across warps, and leaves
the sum in the accumulator's layout. Gates are in base 2.
"""

import math

import triton
import triton.language as tl

from tilewright._runtime.triton_support import round_to
from tilewright.ops.gated_delta_rule.kda import stages
from tilewright.ops.gated_delta_rule.triton.stages import CHUNK, mma

# Gates are mild if none is below this. At the mild level a factor spans at most 16 of them, and so
# lies within exp(+-80), which leaves bf16 room for the elements of a unit vector.
MILD_LOG_DECAY = -5.0
_MILD_LEVEL = tl.constexpr(4)

_LEVELS = tl.constexpr(stages.LEVELS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_MIN_GATE = tl.constexpr(-256.0)  # a decay of 0 in fp32, which a mask's 0 can still multiply


@triton.jit
def gate_operand(g, dtype: tl.constexpr):
    """Log decays as the other stages take them, and the decay of the whole chunk."""
    g *= _LOG2_E
    g = tl.where(g < _MIN_GATE, _MIN_GATE, g)
    return g.to(tl.float16 if dtype == tl.bfloat16 else tl.float32), tl.exp2(tl.sum(g, 0))


@triton.jit
def since_start(gates):
    rows = tl.arange(0, CHUNK)
    return tl.exp2(_sums(rows[None, :] <= rows[:, None], gates))


@triton.jit
def to_end(gates):
    rows = tl.arange(0, CHUNK)
    return tl.exp2(_sums(rows[None, :] > rows[:, None], gates))


@triton.jit
def decayed_products(q, k, gates, qkt, kkt, dtype: tl.constexpr, MILD: tl.constexpr):
    """Adds the decayed `q @ k.T` and `k @ k.T`, which are right for j < i and junk elsewhere.

    With MILD gates one pivot serves every pair of its 32 tokens, so two levels do the work of six.
    """
    rows = tl.arange(0, CHUNK)
    apart = rows[:, None] ^ rows[None, :]  # its top bit is the level of the pair
    if MILD:
        spans = _to_pivot(gates, _MILD_LEVEL)
        spans = tl.where((rows >> _MILD_LEVEL & 1)[:, None] == 1, spans, -spans)
        columns = round_to(k * tl.exp2(-spans), dtype)
        pairs = apart >> _MILD_LEVEL <= 1
        qkt, kkt = _add_pairs(q, k, tl.exp2(spans), columns, pairs, qkt, kkt)
    # Unrolled, the masks are built once for all channels. fp32 has not the registers for that.
    unroll: tl.constexpr = _LEVELS if dtype == tl.bfloat16 else 1
    for level in tl.range(_MILD_LEVEL + 1 if MILD else 0, _LEVELS, loop_unroll_factor=unroll):
        factors = tl.exp2(_to_pivot(gates, level))
        columns = round_to(k * factors, dtype)
        qkt, kkt = _add_pairs(q, k, factors, columns, apart >> level == 1, qkt, kkt)
    return qkt, kkt


@triton.jit
def _add_pairs(q, k, factors, columns, pairs, qkt, kkt):
    qkt = tl.where(pairs, mma(round_to(q * factors, columns.dtype), tl.trans(columns), qkt), qkt)
    kkt = tl.where(pairs, mma(round_to(k * factors, columns.dtype), tl.trans(columns), kkt), kkt)
    return qkt, kkt


@triton.jit
def _to_pivot(gates, level):
    """The sum of the gates between each token and its pivot at this level."""
    token, gate = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    pivot = (token >> level | 1) << level  # the first token of the later half
    first, end = tl.minimum(pivot, token + 1), tl.maximum(pivot, token + 1)
    return _sums((gate >= first) & (gate < end), gates)


@triton.jit
def _sums(mask, gates):
    return mma(tl.where(mask, 1.0, 0.0).to(gates.dtype), gates, None)
