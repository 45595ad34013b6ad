"""`torch.compile` of the plain formulas, specialised for each shape."""

from collections.abc import Sequence
from functools import partial

from kernels.indexer import plain
from kernels.indexer.inputs import Inputs, Search
from kernels.workload import Step
from tools.bench.rivals.common import compiled


def compiled_prolog(sets: Sequence[Inputs]) -> list[Step]:
    prolog = compiled(plain.prolog)
    return [partial(prolog, inputs) for inputs in sets]


def compiled_topk(sets: Sequence[Inputs]) -> list[Step]:
    """The scores are compiled; the selection is `torch.topk` either way."""
    new, lengths = sets[0]["cu_seqlens_q"].diff().tolist(), sets[0]["seq_lens"].tolist()
    search = Search(tuple(zip(new, lengths, strict=True)), sets[0]["top_k"])
    score = compiled(plain.score)
    return [partial(plain.topk, search, inputs, score) for inputs in sets]
