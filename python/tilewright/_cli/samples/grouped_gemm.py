"""The gate and up projections of Qwen3-30B-A3B's experts."""

from functools import partial

import torch

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.gemm.grouped import api

_K, _TOP_K = 2048, 8


def _experts(device: torch.device, *, small: bool) -> Sample:
    tokens, experts, width = (2, 8, 64) if small else (1024, 128, 1536)
    x = torch.randn(tokens, _K, device=device).bfloat16()
    weight = torch.randn(experts, width, _K, device=device, dtype=torch.bfloat16).mul_(_K**-0.5)
    chosen = torch.rand(tokens, experts, device=device).topk(_TOP_K).indices
    owners, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(owners, torch.arange(experts + 1, device=device))
    gather, out = order // _TOP_K, x.new_full((len(order), width), torch.nan)
    call = partial(api.grouped_gemm, x, weight.mT, offsets, gather=gather, out=out)
    groups = x[gather].split(offsets.diff().tolist())
    expected = torch.cat([a.float() @ w.float().T for a, w in zip(groups, weight, strict=True)])
    shapes = f"Qwen3-30B-A3B experts, {tokens} tokens, {_K} to {width}"
    return Sample(api.GROUPED_GEMM, shapes, call, [out], [expected])


MAKERS: list[Maker] = [_experts]
