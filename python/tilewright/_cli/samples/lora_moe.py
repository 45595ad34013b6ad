"""Adapters on the gate and up projections of experts as wide as Qwen3-30B-A3B's."""

from functools import partial

import torch
from torch import Tensor

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.lora.moe import api
from tilewright.ops.lora.moe.plan import MoeLoraPlan

_K, _WIDTH, _RANK = 2048, 768, 16


def _apply(device: torch.device, *, small: bool) -> Sample:
    tokens, adapters, experts, top_k = (2, 2, 4, 2) if small else (32, 4, 128, 8)
    ids = torch.arange(tokens, device=device) % adapters
    topk_ids = torch.rand(tokens, experts, device=device).topk(top_k).indices
    plan = MoeLoraPlan(adapters, experts, tokens, top_k, device)
    plan.update(ids, topk_ids)

    def slices(rows: int, terms: int) -> list[Tensor]:
        both = torch.randn(2, adapters, experts, rows, terms, device=device) * terms**-0.5
        return list(both.bfloat16())

    x, a, b = (
        torch.randn(tokens, _K, device=device).bfloat16(),
        slices(_RANK, _K),
        slices(_WIDTH, _RANK),
    )
    y = x.new_zeros(tokens, top_k, 2 * _WIDTH)
    own = ids[:, None], topk_ids
    parts = [
        up[own].float() @ (down[own].float() @ x.float()[:, None, :, None])
        for down, up in zip(a, b, strict=True)
    ]
    shapes = f"Qwen3 MoE gate_up, {tokens} tokens, {adapters} adapters of rank {_RANK}"
    call = partial(api.lora_moe_apply, x, a, b, y, plan)
    return Sample(api.APPLY, shapes, call, [y], [torch.cat(parts, dim=2)[..., 0]])


MAKERS: list[Maker] = [_apply]
