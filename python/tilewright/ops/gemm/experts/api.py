"""A whole layer of experts. docs/experts.md states its shapes, roundings and limits."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright._runtime.backend import Launch
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.experts import cuda, validate
from tilewright.ops.gemm.experts.calls import DispatchCall, ExpertsCall, Start
from tilewright.ops.gemm.experts.steps import Step, steps
from tilewright.ops.gemm.gated.api import GATED_ACTIVATION
from tilewright.ops.gemm.gated.calls import GatedCall
from tilewright.ops.gemm.grouped.api import GROUPED_GEMM
from tilewright.ops.gemm.grouped.calls import GroupedCall
from tilewright.ops.gemm.grouped.validate import FP8
from tilewright.ops.gemm.quantize.api import QUANTIZE
from tilewright.ops.gemm.quantize.calls import QuantizeCall
from tilewright.ops.gemm.routing.api import COMBINE_EXPERTS, SORT_BY_EXPERT
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

_OPS: dict[type, Op[Any]] = {
    SortCall: SORT_BY_EXPERT,
    QuantizeCall: QUANTIZE,
    GroupedCall: GROUPED_GEMM,
    GatedCall: GATED_ACTIVATION,
    CombineCall: COMBINE_EXPERTS,
}


def _chain(backend: str, call: ExpertsCall) -> Launch[ExpertsCall]:
    """The signature of a call fixes those of its steps, so they need no checks of their own."""
    start = cuda.choose_start(call) if backend == "cuda" else Start.SORT

    def prepare(step: Step) -> Launch[Any]:
        if isinstance(step, DispatchCall):
            return cuda.dispatch(step)
        return _OPS[type(step)].backends[backend](step)

    launches = list(map(prepare, steps(call, start)))  # unlike a loop, it drops each step

    def launch(call: ExpertsCall) -> None:
        remaining = steps(call, start)
        for run in launches:
            run(next(remaining))

    return launch


MOE_EXPERTS = Op(
    "moe_experts",
    ExpertsCall,
    "Tensor x, Tensor gate_up, Tensor down, Tensor topk_ids, Tensor(a!) out, Tensor? topk_weights, "
    "Tensor? expert_map, Tensor? scale_gate_up, Tensor? scale_down, Tensor? scale_x, "
    "str activation, bool power_of_two",
    family="gemm",
    backends={name: partial(_chain, name) for name in GROUPED_GEMM.backends},
    validate=validate.moe_experts,
    check_indices=validate.indices,
)


def moe_experts(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor | None = None,
    *,
    activation: str = "silu",
    expert_map: Tensor | None = None,
    scale_gate_up: Tensor | None = None,
    scale_down: Tensor | None = None,
    scale_x: Tensor | None = None,
    power_of_two: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Sends each token through the gated MLPs that it chose, and adds up their weighted results.

    `x` is [tokens, hidden], `gate_up` [experts, 2 * inner, hidden] with the gates first, and `down`
    [experts, hidden, inner]. `topk_ids` and the fp32 `topk_weights` are [tokens, top_k]. With
    `expert_map`, a choice's expert is `expert_map[id]`. A choice that is padding adds nothing.

    Weights have the dtype of `x`, or are e4m3 with a scale for each 128 x 128. Activations are then
    quantised as by `quantize_fp8`, whose results may also be given as `x` and `scale_x`.
    """
    if out is None:
        validate.tokens(Checker(MOE_EXPERTS.name), x)
        out = x.new_empty(x.shape, dtype=torch.bfloat16 if x.dtype == FP8 else x.dtype)
    options = expert_map, scale_gate_up, scale_down, scale_x, activation, power_of_two
    MOE_EXPERTS(ExpertsCall(x, gate_up, down, topk_ids, out, topk_weights, *options), backend)
    return out
