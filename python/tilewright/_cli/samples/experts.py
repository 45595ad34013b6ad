"""A layer of experts like Qwen3-30B-A3B's, and the small ops that it is made of."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.gemm.experts.api import MOE_EXPERTS, moe_experts
from tilewright.ops.gemm.gated.api import GATED_ACTIVATION, gated_activation
from tilewright.ops.gemm.routing import api as routing

_TOP_K = 8


def _sizes(small: bool) -> tuple[int, int, int, int]:
    """Tokens, experts, and the hidden and inner widths."""
    return (2, 8, 64, 32) if small else (1024, 128, 2048, 768)


def _route(tokens: int, experts: int, device: torch.device) -> tuple[Tensor, Tensor]:
    weights, ids = torch.rand(tokens, experts, device=device).topk(_TOP_K)
    return weights, ids


def _layer(device: torch.device, *, small: bool) -> Sample:
    tokens, experts, hidden, inner = _sizes(small)
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    x, (weights, ids) = normal(tokens, hidden), _route(tokens, experts, device)
    gate_up = normal(experts, 2 * inner, hidden).mul_(hidden**-0.5)
    down = normal(experts, hidden, inner).mul_(inner**-0.5)
    out, expected = torch.full_like(x, torch.nan), torch.zeros_like(x, dtype=torch.float32)
    for expert in range(experts):
        own, choices = (ids == expert).nonzero(as_tuple=True)
        gates, values = (x[own].float() @ gate_up[expert].float().T).chunk(2, dim=1)
        expected[own] += weights[own, choices, None] * silu(gates) * values @ down[expert].float().T
    call = partial(moe_experts, x, gate_up, down, ids, weights, out=out)
    shapes = f"Qwen3-30B-A3B experts, {tokens} tokens of {hidden}"
    return Sample(MOE_EXPERTS, shapes, call, [out], [expected], tolerance=1e-2)


def _sort(device: torch.device, *, small: bool) -> Sample:
    tokens, experts, *_ = _sizes(small)
    _, ids = _route(tokens, experts, device)
    places = torch.zeros_like(ids, dtype=torch.int32)
    expected = ids.flatten().argsort(stable=True).argsort().view_as(ids).float()
    call = partial(routing.sort_by_expert, ids, experts, places=places)
    shapes = f"{tokens} tokens, {_TOP_K} of {experts} experts"
    return Sample(routing.SORT_BY_EXPERT, shapes, call, [places], [expected], tolerance=1e-9)


def _gate(device: torch.device, *, small: bool) -> Sample:
    tokens, _, _, inner = _sizes(small)
    x = torch.randn(tokens * _TOP_K, 2 * inner, device=device).bfloat16()
    out, (gates, values) = x.new_full((len(x), inner), torch.nan), x.float().chunk(2, dim=1)
    call, shapes = partial(gated_activation, x, out=out), f"SiLU, {len(x)} rows of {inner}"
    return Sample(GATED_ACTIVATION, shapes, call, [out], [silu(gates) * values])


def _combine(device: torch.device, *, small: bool) -> Sample:
    tokens, experts, hidden, _ = _sizes(small)
    parts = torch.randn(tokens * _TOP_K, hidden, device=device).bfloat16()
    places = torch.randperm(len(parts), device=device).view(tokens, _TOP_K)
    weights, out = _route(tokens, experts, device)[0], parts.new_full((tokens, hidden), torch.nan)
    call = partial(routing.combine_experts, parts, places, weights, out=out)
    expected = (weights[..., None] * parts[places]).sum(1)
    shapes = f"{tokens} tokens of {hidden}, {_TOP_K} parts each"
    return Sample(routing.COMBINE_EXPERTS, shapes, call, [out], [expected])


MAKERS: list[Maker] = [_layer, _sort, _gate, _combine]
