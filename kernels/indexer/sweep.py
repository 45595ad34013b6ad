"""The indexer's sweep, at GLM-5's sizes."""

from dataclasses import replace
from functools import partial

import torch

from kernels.indexer.cases import GLM5, prolog_workload, topk_workload
from kernels.indexer.inputs import Search
from kernels.workload import Benchmarks, Workload, point

_TOKENS = (1, 8, 33, 257, 2049, 8191, 32768)
_BATCHES = (1, 7, 33, 128)

# The plain formulas, which are the rival, know only this pairing of the rotated values. They also
# need contexts that fill their pages, and that leave the first query at least `top_k` keys.
_MODEL = replace(GLM5, is_neox=True)
_PREFILL_KEYS, _DECODE_KEYS = 40 * 1024, 8 * 1024


def _prolog(tokens: int, device: torch.device) -> Workload:
    return prolog_workload(replace(_MODEL, tokens=tokens), device)


def _topk(sequences: int, new: int, keys: int, device: torch.device) -> Workload:
    search = Search(((new, keys),) * sequences, top_k=2048, heads=_MODEL.heads, page=_MODEL.page)
    return topk_workload(search, device)


SWEEP: Benchmarks = {
    **{point("prolog_glm5", n): partial(_prolog, n) for n in _TOKENS},
    **{point("topk_prefill_glm5_40k", n): partial(_topk, 1, n, _PREFILL_KEYS) for n in _TOKENS},
    **{point("topk_decode_glm5_8k", n): partial(_topk, n, 1, _DECODE_KEYS) for n in _BATCHES},
}
