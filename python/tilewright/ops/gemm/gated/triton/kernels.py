"""The Triton kernel of `gated_activation`, and the parts that `quantize_fp8` shares with it."""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import kernel, multiple_of, round_to, tile, widen
from tilewright.ops.gemm.calls import ACTIVATIONS
from tilewright.ops.gemm.triton.numeric import activate

_GELU, _SILU = (tl.constexpr(ACTIVATIONS.index(name)) for name in ("gelu", "silu"))


@kernel
def activate_tiles(
    x,
    out,
    live_rows,
    rows: tl.int32,
    width: tl.int32,
    x_row: tl.int64,
    x_column: tl.int64,
    out_row: tl.int64,
    out_column: tl.int64,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    if ALIGNED:
        width = multiple_of(width, 8)
    across = tl.cdiv(width, COLUMNS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)).to(tl.int64)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    inside = is_live(row, rows, live_rows)[:, None] & (columns < width)[None, :]
    result = load_gated(x + row * x_row, columns, x_column, width, inside, GATE, ALIGNED)
    tl.store(tile(out + row * out_row, columns, out_column, ALIGNED), result, inside)


@triton.jit
def is_live(row, rows, live_rows):
    live = row < rows
    if live_rows is not None:
        live &= row < tl.load(live_rows)
    return live


@triton.jit
def load_gated(starts, columns, step, width, inside, GATE: tl.constexpr, ALIGNED: tl.constexpr):
    """A tile of results in the dtype of x, whose values lie `width` columns after their gates."""
    result = tl.load(tile(starts, columns, step, ALIGNED), inside, 0.0)
    if GATE is not None:
        gates = widen(result)
        starts += tl.cast(width, tl.int64) * step
        values = widen(tl.load(tile(starts, columns, step, ALIGNED), inside, 0.0))
        if GATE == "gelu_tanh":  # 1 + tanh(u) is 2 sigmoid(2 u)
            gates /= 1 + tl.exp(-gates * (1.59576912 + 0.0713548163 * gates * gates))
        else:
            gates = activate(gates, _SILU if GATE == "silu" else _GELU)
        result = round_to(gates * values, result.dtype)
    return result
