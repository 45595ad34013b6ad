"""The true rank in each slot of a LoRA layer, which vLLM pads with zeros to `max_lora_rank`.

A dense layer shows its wrapper nothing but its stacks of weights, so the ranks travel on the first
stack of B. B is never sharded along its rank, so its shape tells it under any parallelism.
"""

from collections.abc import Callable, Sequence
from functools import partial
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
    setattr(stacks[0], _ATTRIBUTE, _full_ranks(len(stacks), stacks[0]))
    _follow(layer, partial(_record, layer))


def track_experts(layer: Any) -> Tensor:
    """[2, L], for the gate and up projections together, and for the down projection."""
    ranks = _full_ranks(2, layer.w2_lora_b_stacked[0])

    def record(slot: int, found: list[int]) -> None:
        """vLLM lists the down projection second, after the gate or both others in one."""
        _fill(ranks, slot, [max(found[::2]), *found[1:2]])

    _follow(layer, record)
    return ranks


def _full_ranks(rows: int, b: Tensor) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((rows, b.shape[0]), b.shape[-1], dtype=torch.int32, device=b.device)


def _follow(layer: Any, record: Callable[[int, list[int]], None]) -> None:
    """`record` gets a slot, and the rank of each matrix that it is given."""
    load, clear = layer.set_lora, layer.reset_lora

    def set_lora(index: int, lora_a: Any, lora_b: Any) -> None:
        load(index, lora_a, lora_b)
        matrices = lora_b if isinstance(lora_b, list | tuple) else [lora_b]
        record(index, [0 if b is None else b.shape[-1] for b in matrices])

    def reset_lora(index: int) -> None:
        clear(index)
        record(index, [0])

    layer.set_lora, layer.reset_lora = set_lora, reset_lora


def _stacks(layer: Any) -> Sequence[Tensor]:
    b = layer.lora_b_stacked
    return [b] if isinstance(b, Tensor) else b


def _record(layer: Any, slot: int, found: list[int]) -> None:
    ranks = ranks_of(_stacks(layer))
    if ranks is not None:  # or else the layer has made new stacks
        _fill(ranks, slot, found)


def _fill(ranks: Tensor, slot: int, found: list[int]) -> None:
    """A copy from the host would wait for the stream."""
    if len(found) != len(ranks) or len(set(found)) == 1:  # a matrix may span several slices
        ranks[:, slot].fill_(max(found))
        return
    for row, rank in zip(ranks, found, strict=True):
        row[slot].fill_(rank)
