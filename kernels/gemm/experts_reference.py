"""What a layer of experts and its small ops must compute, in fp64 and in plain Python."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels.gemm.quantize_reference import quantize_fp8

_BLOCK = 128
_GATES = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x / 2 * (-x / math.sqrt(2)).erfc(),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
}


def gated_activation(x: Tensor, activation: str) -> Tensor:
    width = x.shape[1] // 2
    return _GATES[activation](x[:, :width].double()) * x[:, width:].double()


def sort_by_expert(
    topk_ids: Tensor, num_experts: int, expert_map: Tensor | None = None
) -> tuple[Tensor, ...]:
    """`offsets`, `gather` and `places`."""
    local = dict(enumerate(range(num_experts) if expert_map is None else expert_map.tolist()))
    groups: dict[int, list[int]] = {expert: [] for expert in range(num_experts)}
    for pair, chosen in enumerate(topk_ids.flatten().tolist()):
        groups.get(local.get(chosen, -1), []).append(pair)
    offsets, gather, places = [0], [-1] * topk_ids.numel(), [-1] * topk_ids.numel()
    for pairs in groups.values():
        for row, pair in enumerate(pairs, offsets[-1]):
            gather[row], places[pair] = pair // topk_ids.shape[1], row
        offsets.append(offsets[-1] + len(pairs))
    results = [topk_ids.new_tensor(x, dtype=torch.int32) for x in (offsets, gather, places)]
    return *results[:2], results[2].view(topk_ids.shape)


def weighted_parts(parts: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """[tokens, top_k, N], with zeros for padding. `combine_experts` adds them up."""
    terms = parts.new_zeros(*places.shape, parts.shape[1], dtype=torch.float64)
    is_live = (places >= 0) & (places < len(parts))
    factors = 1 if weights is None else weights[is_live].double()[:, None]
    terms[is_live] = factors * parts[places[is_live].long()].double()
    return terms


def _scaled(codes: Tensor, scales: Tensor | None, rows: int) -> Tensor:
    if scales is None:
        return codes.double()
    return codes.double() * scales.repeat_interleave(rows, 0).repeat_interleave(_BLOCK, 1)


def moe_experts(inputs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """`out`, of this dtype, before its last rounding. It rounds elsewhere as the op does."""
    x, ids, is_fp8 = inputs["x"], inputs["topk_ids"], inputs["down"].itemsize == 1

    def operand(rows: Tensor) -> Tensor:
        if not is_fp8:
            return rows.double()
        return _scaled(*quantize_fp8(rows, _BLOCK, inputs.get("power_of_two", False)), 1)

    def project(rows: Tensor, name: str, expert: int) -> Tensor:
        scales = inputs[f"scale_{name}"][expert] if is_fp8 else None
        return (rows @ _scaled(inputs[name][expert], scales, _BLOCK).T).to(dtype)

    a = _scaled(x, inputs["scale_x"], 1) if x.itemsize == 1 else operand(x)
    experts, mapping = len(inputs["down"]), inputs.get("expert_map")
    weights, out = inputs.get("topk_weights"), torch.zeros_like(a)
    for chosen, expert in enumerate(range(experts) if mapping is None else mapping.tolist()):
        tokens, choices = (ids == chosen).nonzero(as_tuple=True)
        if 0 <= expert < experts and len(tokens):
            both = project(a[tokens], "gate_up", expert)
            inner = gated_activation(both, inputs.get("activation", "silu")).to(dtype)
            parts = project(operand(inner), "down", expert).double()
            factors = 1 if weights is None else weights[tokens, choices, None]
            out.index_add_(0, tokens, factors * parts)
    return out
