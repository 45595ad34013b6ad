"""The calls that make up a layer of experts, and the tensors between them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.experts.calls import ExpertsCall
from tilewright.ops.gemm.gated.calls import GatedCall
from tilewright.ops.gemm.grouped.calls import GroupedCall
from tilewright.ops.gemm.grouped.validate import FP8
from tilewright.ops.gemm.quantize.calls import QuantizeCall, new_scales
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

Step = SortCall | QuantizeCall | GroupedCall | GatedCall | CombineCall

# From this many rows for each expert on, the first product is faster with its rows in order.
_SORTED_ROWS = 16


def steps(call: ExpertsCall) -> Iterator[Step]:
    """Run and drop each before you ask for the next, which may then reuse its memory."""
    (experts, hidden, inner), rows = call.down.shape, call.topk_ids.numel()
    indices = partial(call.out.new_empty, dtype=torch.int32)
    offsets, gather, places = indices(experts + 1), indices(rows), indices(call.topk_ids.shape)
    yield SortCall(call.topk_ids, offsets, gather, places, call.expert_map)

    def quantized(x: Tensor, rows: int, width: int, *options: str | Tensor | None) -> QuantizeCall:
        codes, scales = x.new_empty(rows, width, dtype=FP8), new_scales(x, rows, width // BLOCK)
        return QuantizeCall(x, codes, scales, BLOCK, call.power_of_two, *options)  # type: ignore[arg-type]

    def product(w: Tensor, scales: Tensor | None, order: Tensor | None) -> GroupedCall:
        out, scale_b = call.out.new_empty(rows, w.shape[1]), None if scales is None else scales.mT
        return GroupedCall(a, w.mT, offsets, out, scale_a, scale_b, order, None, None)

    step: Step
    a, scale_a, is_sorted = call.x, call.scale_x, False
    if call.x.dtype != call.down.dtype:
        is_sorted = rows >= _SORTED_ROWS * len(
            call.down if call.expert_map is None else call.expert_map
        )
        step = (
            quantized(a, rows, hidden, None, None, places) if is_sorted else quantized(a, *a.shape)
        )
        a, scale_a = step.codes, step.scales
        yield step
    yield (step := product(call.gate_up, call.scale_gate_up, None if is_sorted else gather))

    del a
    live_rows = None if call.expert_map is None else offsets[-1:]  # or else nearly all are live
    if call.down.dtype == FP8:
        step = quantized(step.out, rows, inner, call.activation, live_rows)
        a, scale_a = step.codes, step.scales
    else:
        a = call.out.new_empty(rows, inner)
        step = GatedCall(step.out, a, call.activation, live_rows)
    yield step
    del step
    yield (step := product(call.down, call.scale_down, None))
    yield CombineCall(step.out, places, call.out, call.topk_weights)
