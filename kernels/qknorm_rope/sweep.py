"""QK-norm + RoPE's sweep: the heads of each model, without the write to the cache and with it."""

from dataclasses import replace
from functools import partial

import torch

from kernels import models
from kernels.qknorm_rope.cases import Case, workload
from kernels.workload import TOKENS, Benchmarks, point

_TOKENS = (1, 2, 7, 16, 33, 64, 127, 256, 385, 512, 777, 1024, 2049, 4096, 8191, 16384, 32768)

_HEADS = {
    name: Case(q_heads=model.q_heads, k_heads=model.kv_heads, head_dim=model.head_dim)
    for name, model in models.SWEPT.items()
} | {"qwen3.5": Case(q_heads=16, k_heads=2, head_dim=256, rope_dim=64)}
_STORES = {
    f"store_{name}": replace(case, cache_dtype=torch.bfloat16) for name, case in _HEADS.items()
}

SWEEP: Benchmarks = {
    point(name, tokens): partial(workload, replace(case, tokens=tokens))
    for series, counts in ((_HEADS, _TOKENS), (_STORES, TOKENS))
    for name, case in series.items()
    for tokens in counts
}
