"""Multi-LoRA's sweep: a layer of each model, at two ranks, on seven kinds of batch."""

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kernels import models
from kernels.lora.cases import Batch, workload
from kernels.workload import Benchmarks, Workload, point

_MODELS = {"llama3_8b": models.LLAMA_3_8B, **models.SWEPT}
_TOKENS = (1, 7, 33, 64, 257, 512, 2049, 8191, 32768)
_MAX_IN_DECODE = 512  # an engine would run more tokens than this as a prefill
_MAX_BESIDE_PREFILL = 64


def _seeded() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _shuffled(ids: Tensor, slots: int) -> Batch:
    order = torch.randperm(len(ids), generator=_seeded())
    return Batch(ids[order], slots, prefill=len(ids) > _MAX_IN_DECODE)


def _even(slots: int, tokens: int) -> Batch:
    return _shuffled(torch.arange(tokens) % slots, slots)


def _zipf(tokens: int) -> Batch:
    odds = torch.arange(1, 33) ** -1.2
    return _shuffled(odds.multinomial(tokens, replacement=True, generator=_seeded()), 32)


def _mixed_ranks(tokens: int) -> Batch:
    return _even(32, tokens)._replace(ranks=(64, 32, 16, 8) * 8)


def _mostly_base(tokens: int) -> Batch:
    places = torch.arange(tokens)
    return _shuffled(torch.where(places % 10 == 0, places // 10 % 8, -1), 8)


def _two_of_128(tokens: int) -> Batch:
    return _shuffled(torch.where(torch.arange(tokens) % 2 == 0, 5, 125), 128)


def _decode_beside_prefill(tokens: int) -> Batch:
    """Single tokens on any slots, and then two requests that share the rest."""
    singles = torch.randint(32, (min(_MAX_BESIDE_PREFILL, tokens // 2),), generator=_seeded())
    rest = tokens - len(singles)
    ids = torch.cat([singles, torch.arange(rest) * 2 // rest])
    return Batch(ids, 32, prefill=tokens > _MAX_BESIDE_PREFILL)


BATCHES: dict[str, Callable[[int], Batch]] = {
    "even8": partial(_even, 8),
    "even128": partial(_even, 128),
    "zipf": _zipf,
    "mixed_ranks": _mixed_ranks,
    "mostly_base": _mostly_base,
    "2of128": _two_of_128,
    "decode_prefill": _decode_beside_prefill,
}


def _layer(model: str, rank: int, batch: str, tokens: int, device: torch.device) -> Workload:
    return workload(_MODELS[model], rank, BATCHES[batch](tokens), device)


SWEEP: Benchmarks = {
    point(f"{model}_r{rank}_{batch}", tokens): partial(_layer, model, rank, batch, tokens)
    for model, rank, batch, tokens in product(_MODELS, (16, 64), BATCHES, _TOKENS)
    if rank == 64 or batch != "mixed_ranks"
}
