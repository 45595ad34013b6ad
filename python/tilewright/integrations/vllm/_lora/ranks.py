"""The true rank in each slot of a LoRA layer, which vLLM pads with zeros to `max_lora_rank`.

A layer shows its wrapper nothing but its stacks of weights, so the ranks travel on the first stack
of B. B is never sharded along its rank, so its shape tells the rank under any parallelism.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "tilewright_ranks"


def ranks_of(b: Sequence[Tensor]) -> Tensor | None:
    """[S, L], if these are all the stacks of a tracked layer. A model may pass only some."""
    ranks: Tensor | None = getattr(b[0], _ATTRIBUTE, None)
    return ranks if ranks is not None and ranks.shape[0] == len(b) else None


def track(layer: Any) -> None:
    """Follow `layer.set_lora` and `layer.reset_lora`. Until then, a slot has the full rank."""
    stacks = _stacks(layer)
    if ranks_of(stacks) is not None:
        return
    slots, rank, device = stacks[0].shape[0], stacks[0].shape[-1], stacks[0].device
    with torch.inference_mode(False):
        ranks = torch.full((len(stacks), slots), rank, dtype=torch.int32, device=device)
    setattr(stacks[0], _ATTRIBUTE, ranks)
    load, clear = layer.set_lora, layer.reset_lora

    def set_lora(index: int, lora_a: Any, lora_b: Any) -> None:
        load(index, lora_a, lora_b)
        _record(layer, index, lora_b if isinstance(lora_b, list | tuple) else [lora_b])

    def reset_lora(index: int) -> None:
        clear(index)
        _record(layer, index, [None])

    layer.set_lora, layer.reset_lora = set_lora, reset_lora


def _stacks(layer: Any) -> Sequence[Tensor]:
    b = layer.lora_b_stacked
    return [b] if isinstance(b, Tensor) else b


def _record(layer: Any, slot: int, b: Sequence[Tensor | None]) -> None:
    """Fills, since a copy from the host would wait for the stream."""
    ranks = ranks_of(_stacks(layer))
    if ranks is None:  # the layer has made new stacks
        return
    found = [0 if weight is None else weight.shape[-1] for weight in b]
    if len(found) != len(ranks) or len(set(found)) == 1:  # a matrix may span several slices
        ranks[:, slot].fill_(max(found))
        return
    for row, rank in zip(ranks, found, strict=True):
        row[slot].fill_(rank)
