"""How the delta rule's Triton kernels read gates, indices and states.

These may be absent or have one of two dtypes. So that no mix of them costs a compilation, each
comes as an address and the bytes of one element, with 0 bytes if it is absent. `x_axis` is the
stride of x along that axis.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import aligned, multiple_of, round_to, widen
from tilewright.ops.gated_delta_rule import calls

_L2_NORM_EPS = tl.constexpr(calls.L2_NORM_EPS)


@triton.jit
def load_index(address, size, offset):
    if size == 4:
        index = tl.load(address.to(tl.pointer_type(tl.int32)) + offset).to(tl.int64)
    else:
        index = tl.load(address.to(tl.pointer_type(tl.int64)) + offset)
    return index


@triton.jit
def load_floats(address, size, offsets, mask, NARROW: tl.constexpr):
    """As fp32, with zeros outside the mask. Elements of 2 bytes are of dtype NARROW."""
    if size == 4:
        values = tl.load(address.to(tl.pointer_type(tl.float32)) + offsets, mask, 0.0)
    else:
        values = widen(tl.load(address.to(tl.pointer_type(NARROW)) + offsets, mask, 0.0))
    return values


@triton.jit
def rows_at(base, offset, indices, step):
    """A column of pointers to aligned rows."""
    return (aligned(base + offset, True) + indices * multiple_of(step, 8))[:, None]


@triton.jit
def state_pointers(
    state, key, value, key_dim, value_dim, key_step, value_step, VECTORS: tl.constexpr
):
    """Pointers [keys, values] into one state, and which keys and values it has.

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
    return tile, key < key_dim, value < value_dim


@triton.jit
def load_state(address, size, rows, value, value_step, mask, NARROW: tl.constexpr):
    """The tile at the offsets `rows[:, None] + value * value_step`, as fp32.

    The compiler lays threads along K unless it can see a unit stride along V, hence the branch.
    """
    if value_step == 1:
        state = load_floats(address, size, rows[:, None] + value[None, :], mask, NARROW)
    else:
        offsets = rows[:, None] + value[None, :].to(tl.int64) * value_step
        state = load_floats(address, size, offsets, mask, NARROW)
    return state


@triton.jit
def store_state(address, size, rows, value, value_step, state, mask, NARROW: tl.constexpr):
    if value_step == 1:
        _store_floats(address, size, rows[:, None] + value[None, :], state, mask, NARROW)
    else:
        offsets = rows[:, None] + value[None, :].to(tl.int64) * value_step
        _store_floats(address, size, offsets, state, mask, NARROW)


@triton.jit
def state_row(sequence, indices, indices_size, indices_step, null_index, rows):
    """A sequence's row among the states, and whether it is live."""
    row, live = sequence, sequence >= 0
    if indices_size != 0:
        row = load_index(indices, indices_size, sequence * indices_step)
        live = (row >= 0) & (row < rows) & (row != null_index)
    return row, live


@triton.jit
def log_decay(raw, a_log, dt_bias):
    """`-exp(a_log) * softplus(raw + dt_bias)`, with its relative precision kept near 0."""
    x = raw + dt_bias
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    log1p = tl.where(kept == 0, small, tl.log(1 + small) * (small / kept))
    return -tl.exp(a_log) * (tl.maximum(x, 0.0) + log1p)


@triton.jit
def any_log_decay(raw, a_log, dt_bias, lower_bound, BOUNDED: tl.constexpr):
    if BOUNDED:
        gates = lower_bound * tl.sigmoid(tl.exp(a_log) * (raw + dt_bias))
    else:
        gates = log_decay(raw, a_log, dt_bias)
    return gates


@triton.jit
def norm_factor(squares, normalise):
    """What a row with this sum of squares is multiplied by."""
    return tl.where(normalise != 0, tl.rsqrt(squares + _L2_NORM_EPS), 1.0)


@triton.jit
def _store_floats(address, size, offsets, state, mask, NARROW: tl.constexpr):
    if size == 4:
        tl.store(address.to(tl.pointer_type(tl.float32)) + offsets, state, mask)
    else:
        tl.store(address.to(tl.pointer_type(NARROW)) + offsets, round_to(state, NARROW), mask)
