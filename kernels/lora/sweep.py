"""Multi-LoRA's sweep: a layer of each model, at two ranks, on seven kinds of batch.

Fewer of those come with the layer's own GEMMs, and on experts.
"""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from kernels import models
from kernels.lora import cases, linear_cases, moe_cases
from kernels.lora.cases import Batch
from kernels.workload import TOKENS, Benchmarks, Workload, point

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


def _layer(
    workload: Callable[..., Workload],
    model: Any,
    rank: int,
    batch: str,
    tokens: int,
    device: torch.device,
) -> Workload:
    return workload(model, rank, BATCHES[batch](tokens), device)


_UPDATES = {
    f"{name}_r{rank}_{batch}": (cases.workload, model, rank, batch)
    for (name, model), rank, batch in product(models.DENSE.items(), (16, 64), BATCHES)
    if rank == 64 or batch != "mixed_ranks"
}
_LINEAR = {
    f"linear_{name}_r{rank}_{batch}": (linear_cases.workload, models.DENSE[name], rank, batch)
    for name in ("llama3_8b", "llama3_70b_tp8", "qwen3_0.6b")
    for rank, batch in ((16, "even8"), (64, "zipf"))
}
_MOE = {
    f"moe_{name}_r{rank}_even8": (moe_cases.workload, models.MOE[name], rank, "even8")
    for name, rank in (
        ("qwen3_30b_tp1", 16),
        ("qwen3_30b_tp1", 64),
        ("qwen3_30b_tp8", 16),
        ("qwen3_235b_tp4", 32),
        ("qwen3_235b_tp8", 16),
        ("dsv3_tp8", 16),
    )
}

SWEEP: Benchmarks = {
    point(name, tokens): partial(_layer, workload, model, rank, batch, tokens)
    for series, counts in ((_UPDATES, _TOKENS), (_LINEAR | _MOE, TOKENS))
    for name, (workload, model, rank, batch) in series.items()
    for tokens in counts
}
