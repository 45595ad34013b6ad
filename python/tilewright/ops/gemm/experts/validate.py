"""What `moe_experts` accepts."""

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, Checker
from tilewright.ops.gemm.block_scales import BLOCK
from tilewright.ops.gemm.experts.calls import ExpertsCall
from tilewright.ops.gemm.gated.validate import gate
from tilewright.ops.gemm.grouped.validate import FP8
from tilewright.ops.gemm.routing.validate import choices, chosen_experts


def moe_experts(check: Checker, call: ExpertsCall) -> None:
    tokens(check, call.x)
    count, hidden = call.x.shape
    check.tensor("down", call.down, ["experts", hidden, "inner"], [call.x.dtype, FP8])
    experts, _, inner = call.down.shape
    check.tensor("gate_up", call.gate_up, [experts, 2 * inner, hidden], [call.down.dtype])
    choices(check, call.topk_ids, call.expert_map, count)
    dtypes = HALF_DTYPES if call.x.dtype == FP8 else [call.x.dtype]
    check.tensor("out", call.out, call.x.shape, dtypes, written=True)
    if call.topk_weights is not None:
        check.tensor("topk_weights", call.topk_weights, call.topk_ids.shape, [torch.float32])
    _scales(check, call)
    gate(check, call.activation)
    check.flag("power_of_two", call.power_of_two)


def tokens(check: Checker, x: Tensor) -> None:
    check.tensor("x", x, ["tokens", "hidden"], (*HALF_DTYPES, FP8))


def _scales(check: Checker, call: ExpertsCall) -> None:
    experts, hidden, inner = call.down.shape
    if call.down.dtype == FP8 and (hidden % BLOCK or inner % BLOCK):
        expected = f"multiples of {BLOCK} in fp8"
        check.wrong_value("hidden and inner", expected, f"{hidden} and {inner}")
    hidden, inner = hidden // BLOCK, inner // BLOCK
    shapes = {
        "gate_up": [experts, 2 * inner, hidden],
        "down": [experts, hidden, inner],
        "x": [call.x.shape[0], hidden],
    }
    for name, shape in shapes.items():
        scale = getattr(call, f"scale_{name}")
        if getattr(call, name).dtype == FP8:
            check.tensor(f"scale_{name}", scale, shape, [torch.float32])
        elif scale is not None:
            check.wrong_value(f"scale_{name}", f"None with a 16-bit {name}", "a value")


def indices(check: Checker, call: ExpertsCall) -> None:
    chosen_experts(check, call.topk_ids, call.expert_map, len(call.down))
