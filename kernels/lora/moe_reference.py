"""What LoRA on experts computes, in fp64: multi-LoRA on each token's experts, one by one.

Each pair of a token and an expert stands for a token, and each expert of an adapter for an adapter.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kernels.lora import reference


def groups(
    ids: Tensor,
    topk_ids: Tensor,
    slots: int,
    experts: int,
    expert_map: Tensor | None = None,
    adapter_enabled: Tensor | None = None,
) -> Tensor:
    """[T, top_k]: `adapter * experts + expert`, or -1 for padding."""
    places = range(experts) if expert_map is None else expert_map.tolist()
    local = {expert: place for expert, place in enumerate(places) if 0 <= place < experts}
    flags = [1] * slots if adapter_enabled is None else adapter_enabled.tolist()
    enabled = {slot for slot in range(slots) if flags[slot]}
    found = [
        [slot * experts + local[e] if slot in enabled and e in local else -1 for e in chosen]
        for slot, chosen in zip(ids.tolist(), topk_ids.tolist(), strict=True)
    ]
    return torch.tensor(found, dtype=torch.int64, device=ids.device).view(topk_ids.shape)


def as_dense(
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    y: Tensor,
    groups: Tensor,
    experts: int,
    scale: float | Tensor = 1.0,
    topk_weights: Tensor | None = None,
    ranks: Tensor | None = None,
) -> dict[str, Any]:
    """The operands of `reference.apply`. The routing weights go into x, exactly."""

    def per_group(weights: Tensor) -> Tensor:
        return weights.expand(-1, experts, -1, -1).flatten(0, 1)

    x = (x if x.dim() == 3 else x[:, None]).expand(-1, groups.shape[1], -1).double()
    return {
        "x": (x if topk_weights is None else x * topk_weights[..., None]).flatten(0, 1),
        "a": list(map(per_group, a)),
        "b": list(map(per_group, b)),
        "y": y.flatten(0, 1),
        "ids": groups.flatten(),
        "scale": scale.repeat_interleave(experts) if isinstance(scale, Tensor) else scale,
        "ranks": None if ranks is None else ranks.repeat_interleave(experts, dim=-1),
    }


def apply(dense: dict[str, Any], offset: int = 0, accumulate: bool = True) -> Tensor:
    """y as [T * top_k, columns], from the operands that `as_dense` gives."""
    hidden = reference.shrink(*(dense[name] for name in ("x", "a", "ids", "scale", "ranks")))
    rest = dense["b"], dense["y"], dense["ids"], offset, accumulate, dense["ranks"]
    return reference.expand(hidden, *rest)
