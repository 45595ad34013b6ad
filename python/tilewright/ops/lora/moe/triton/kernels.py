"""The Triton kernels of LoRA on experts.

`x_axis` is the stride of x along that axis. ALIGNED promises unit strides along the last axes, and
rows that start and end on 16 bytes. An optional tensor is read only if its flag is set.
"""

import triton
import triton.language as tl

from tilewright._runtime.triton_support import dot, kernel, multiple_of, round_to, tile, widen
from tilewright.ops.lora.triton.kernels import add_update, load_tile, read_rank, read_record


@kernel
def find_groups(
    ids,
    topk_ids,
    expert_map,
    adapter_enabled,
    groups,
    pairs: tl.int32,
    top_k: tl.int32,
    max_loras: tl.int32,
    num_experts: tl.int32,
    ids_token: tl.int64,
    topk_token: tl.int64,
    topk_choice: tl.int64,
    has_map: tl.int32,
    map_expert: tl.int64,
    mapped_experts: tl.int64,
    has_enabled: tl.int32,
    enabled_adapter: tl.int64,
    BLOCK: tl.constexpr,
):
    """Each pair's group, or -1."""
    pair = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, choice = (pair // top_k).to(tl.int64), (pair % top_k).to(tl.int64)
    adapter = tl.load(ids + token * ids_token, pair < pairs, -1).to(tl.int64)
    expert = tl.load(topk_ids + token * topk_token + choice * topk_choice, pair < pairs, -1)
    expert = expert.to(tl.int64)
    live = (adapter >= 0) & (adapter < max_loras) & (expert >= 0) & (expert < mapped_experts)
    if has_enabled != 0:
        live &= tl.load(adapter_enabled + adapter * enabled_adapter, live, 0) != 0
    if has_map != 0:
        expert = tl.load(expert_map + expert * map_expert, live, -1).to(tl.int64)
    live &= (expert >= 0) & (expert < num_experts)
    group = tl.where(live, adapter * num_experts + expert, -1)
    tl.store(groups + pair, group.to(tl.int32), pair < pairs)


@kernel
def apply_slice(
    x,
    a,
    b,
    y,
    table,
    ranks,
    scales,
    topk_weights,
    scale: tl.float32,
    tiles_start: tl.int64,
    order_start: tl.int64,
    pairs: tl.int32,
    top_k: tl.int32,
    num_experts: tl.int32,
    accumulate: tl.int32,
    max_rank: tl.int32,
    k: tl.int32,
    width: tl.int32,
    has_ranks: tl.int32,
    ranks_adapter: tl.int64,
    has_scales: tl.int32,
    scales_adapter: tl.int64,
    has_weights: tl.int32,
    weights_token: tl.int64,
    weights_choice: tl.int64,
    x_token: tl.int64,
    x_choice: tl.int64,
    x_column: tl.int64,
    a_adapter: tl.int64,
    a_expert: tl.int64,
    a_rank: tl.int64,
    a_column: tl.int64,
    b_adapter: tl.int64,
    b_expert: tl.int64,
    b_column: tl.int64,
    b_rank: tl.int64,
    y_token: tl.int64,
    y_choice: tl.int64,
    y_column: tl.int64,
    PAIRS: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
):
    """A program takes a tile through both products, PAIRS pairs at a time. RANKS holds all."""
    VECTOR: tl.constexpr = 8 if ALIGNED else 1
    k, width, rank = multiple_of(k, VECTOR), multiple_of(width, VECTOR), tl.arange(0, RANKS)
    for index in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        group, start, count = read_record(table + tiles_start, tl.cast(index, tl.int64))
        adapter, expert = group // num_experts, group % num_experts
        true_rank = read_rank(ranks + adapter * ranks_adapter, has_ranks != 0, max_rank)
        own_scale = tl.load(scales + adapter * scales_adapter, has_scales != 0, scale)
        a_rows = a + adapter * a_adapter + expert * a_expert + rank.to(tl.int64) * a_rank
        b_matrix = b + adapter * b_adapter + expert * b_expert
        # Loads take whole vectors. What they bring from past the true rank may be NaN.
        loaded, used = rank < tl.cdiv(true_rank, VECTOR) * VECTOR, rank < true_rank

        for first in range(0, tl.where((true_rank > 0) | (accumulate == 0), count, 0), PAIRS):
            row = first + tl.arange(0, PAIRS)
            pair = tl.load(table + order_start + start + row, row < count, pairs)
            token, choice = (pair // top_k).to(tl.int64), (pair % top_k).to(tl.int64)
            present = pair < pairs
            x_rows = x + token * x_token + choice * x_choice
            hidden = _shrink(x_rows, present, x_column, a_rows, used, a_column, k, BLOCK, ALIGNED)
            weights = topk_weights + token * weights_token + choice * weights_choice
            factor = own_scale * tl.load(weights, present & (has_weights != 0), 1.0)
            hidden = tl.where(used[None, :], hidden * factor[:, None], 0.0)

            y_rows = y + token * y_token + choice * y_choice
            # One stage: ptxas before 13.3 miscompiles a pipelined MMA of a value cast in-loop.
            for begin in tl.range(0, width, BLOCK, num_stages=1):
                column = begin + tl.arange(0, BLOCK)
                outputs = tile(y_rows, column, y_column, ALIGNED)
                written = present[:, None] & (column < width)[None, :]
                before = tl.load(outputs, written & (accumulate != 0), 0.0)
                b_rows = b_matrix + column.to(tl.int64) * b_column
                up = load_tile(b_rows, column < width, rank, loaded, b_rank, ALIGNED)
                up = tl.where(used[None, :], up, tl.zeros_like(up))
                delta = add_update(hidden, up, tl.zeros([PAIRS, BLOCK], tl.float32))
                tl.store(outputs, round_to(widen(before) + delta, before.dtype), written)


@triton.jit
def _shrink(
    x_rows, present, x_column, a_rows, used, a_column, k, BLOCK: tl.constexpr, ALIGNED: tl.constexpr
):
    acc = tl.zeros([present.shape[0], used.shape[0]], tl.float32)
    for begin in range(0, k, BLOCK):
        column = begin + tl.arange(0, BLOCK)
        inputs = load_tile(x_rows, present, column, column < k, x_column, ALIGNED)
        acc = dot(inputs, load_tile(a_rows, used, column, column < k, a_column, ALIGNED).T, acc)
    return acc
