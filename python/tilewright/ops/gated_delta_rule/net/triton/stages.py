"""The stages around the rule, which the step and the prefill share.

A sequence's raw inputs are numbered by `place`, from 0. Places -3 to -1 are its history, which
comes from `conv_state`. Tiles have channels first, since the compiler lays threads along the first
axis when it sees no unit stride. `x_axis` is the stride of x along that axis.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import round_to, widen
from tilewright.ops.gated_delta_rule.net import calls

TAPS, HISTORY = tl.constexpr(calls.TAPS), tl.constexpr(calls.HISTORY)


@triton.jit
def raw_inputs(source, place, mask):
    """The fp32 tile [channels, places], with zeros outside the mask.

    `source` is a column of pointers to place 0 and the stride between places, the same for place
    -3, and whether to read the history. Unread, it is zeros.
    """
    tokens, token_step, history, column_step, reads_history = source
    place = place.to(tl.int64)[None, :]
    values = widen(tl.load(tokens + place * token_step, mask & (place >= 0), 0.0))
    if reads_history:
        earlier = tl.load(history + (place + HISTORY) * column_step, mask & (place < 0), 0.0)
        values = tl.where(place < 0, widen(earlier), values)
    return values


@triton.jit
def load_taps(weight, weight_channel, weight_tap, bias, bias_channel, channel, is_channel):
    """The bias and the four taps of these channels, in fp32. `bias` may be None."""
    weight += channel * weight_channel
    if bias is None:
        offset = tl.full(channel.shape, 0, tl.float32)
    else:
        offset = widen(tl.load(bias + channel * bias_channel, is_channel, 0.0))
    taps = [widen(tl.load(weight + tap * weight_tap, is_channel, 0.0)) for tap in (0, 1, 2, 3)]
    return offset, taps


@triton.jit
def convolve(source, place, mask, bias, taps):
    """The causal convolution and SiLU."""
    mixed = bias
    for tap in tl.static_range(TAPS):
        mixed = tl.fma(raw_inputs(source, place + (tap - HISTORY), mask), taps[tap], mixed)
    return mixed * tl.sigmoid(mixed)


@triton.jit
def store_history(row, column_step, source, end, count, is_channel, COLUMNS: tl.constexpr):
    """Copies the `count` raw inputs before place `end` to the first columns of a pool's `row`.

    That row may be the source's, so every thread reads before any writes.
    """
    column = tl.arange(0, COLUMNS)
    mask = (column < count)[None, :] & is_channel
    values = round_to(raw_inputs(source, end - count + column, mask), row.dtype.element_ty)
    tl.debug_barrier()
    tl.store(row + column.to(tl.int64)[None, :] * column_step, values, mask)


@triton.jit
def gated_norm(o, z, weight, value_dim, eps, silu):
    """On fp32 rows along the last axis, which hold zeros past `value_dim`."""
    factor = tl.rsqrt(tl.sum(o * o, -1, keep_dims=True) / value_dim + eps)
    return o * factor * weight * (tl.sigmoid(z) * tl.where(silu != 0, z, 1.0))
