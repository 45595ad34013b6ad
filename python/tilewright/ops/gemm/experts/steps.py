"""The calls that make up a layer of experts, and the tensors between them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.experts.calls import DispatchCall, ExpertsCall, Start
from tilewright.ops.gemm.gated.calls import GatedCall
from tilewright.ops.gemm.grouped.calls import GroupedCall
from tilewright.ops.gemm.grouped.validate import FP8
from tilewright.ops.gemm.quantize.calls import QuantizeCall, new_scales
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

Step = DispatchCall | SortCall | QuantizeCall | GroupedCall | GatedCall | CombineCall


def steps(call: ExpertsCall, start: Start) -> Iterator[Step]:
    """Run and drop each before you ask for the next, which may then reuse its memory."""
    (experts, hidden, inner), rows = call.down.shape, call.topk_ids.numel()
    indices = partial(call.out.new_empty, dtype=torch.int32)
    offsets, places = indices(experts + 1), indices(call.topk_ids.shape)

    def new_operand(rows: int, width: int) -> tuple[Tensor, Tensor | None]:
        values = call.down.new_empty(rows, width)
        return values, new_scales(values, rows, width // BLOCK) if values.dtype == FP8 else None

    def product(weights: Tensor, scales: Tensor | None, gather: Tensor | None) -> GroupedCall:
        out = call.out.new_empty(rows, weights.shape[1])
        scale_b = None if scales is None else scales.mT
        return GroupedCall(a, weights.mT, offsets, out, scale_a, scale_b, gather, None, None)

    a, scale_a = call.x, call.scale_x
    gather = None if start is Start.SORT_AND_SPREAD else indices(rows)
    if gather is None or start is Start.SORT_AND_QUANTIZE:
        a, scale_a = new_operand(rows if gather is None else len(a), hidden)
        routing = call.topk_ids, offsets, gather, places, call.expert_map
        yield DispatchCall(*routing, call.x, a, scale_a, call.power_of_two)
    else:
        yield SortCall(call.topk_ids, offsets, gather, places, call.expert_map)
        if a.dtype != call.down.dtype:
            a, scale_a = new_operand(*a.shape)
            assert scale_a is not None
            yield QuantizeCall(call.x, a, scale_a, BLOCK, call.power_of_two)
    yield (up := product(call.gate_up, call.scale_gate_up, gather))

    both = up.out
    del up, a, scale_a
    a, scale_a = new_operand(rows, inner)
    live_rows = None if call.expert_map is None else offsets[-1:]  # or else nearly all are live
    if scale_a is None:
        yield GatedCall(both, a, call.activation, live_rows)
    else:
        yield QuantizeCall(both, a, scale_a, BLOCK, call.power_of_two, call.activation, live_rows)

    del both
    yield (down := product(call.down, call.scale_down, None))
    yield CombineCall(down.out, places, call.out, call.topk_weights)
