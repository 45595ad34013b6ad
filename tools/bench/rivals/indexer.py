"""`torch.compile` of the plain formulas, specialised for each shape."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from kernels.indexer import plain
from kernels.indexer.inputs import Inputs, Search
from kernels.workload import Step


def _compile(formula: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """With `fullgraph`, what cannot be compiled raises, and is never timed as eager code."""
    torch._dynamo.config.recompile_limit = 64  # a sweep has more shapes than the default allows
    return torch.compile(formula, dynamic=False, fullgraph=True, **options)


def compiled_prolog(sets: Sequence[Inputs]) -> list[Step]:
    prolog = _compile(plain.prolog)
    return [partial(prolog, inputs) for inputs in sets]


def compiled_topk(sets: Sequence[Inputs]) -> list[Step]:
    """The scores are compiled; the selection is `torch.topk` either way."""
    new, lengths = sets[0]["cu_seqlens_q"].diff().tolist(), sets[0]["seq_lens"].tolist()
    search = Search(tuple(zip(new, lengths, strict=True)), sets[0]["top_k"])
    score = _compile(plain.score)
    return [partial(plain.topk, search, inputs, score) for inputs in sets]
