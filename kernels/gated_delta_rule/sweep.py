"""The delta rule's sweep: Qwen3.5's heads, in the prefill of one sequence and in decode."""

from functools import partial

import torch

from kernels.gated_delta_rule.cases import ENGINE_DECODE, Case, decoding, workload
from kernels.workload import Benchmarks, Workload, point

_HEADS = ((16, 48), (16, 64), (2, 8))  # of keys and of values
_LENGTHS = (1, 63, 257, 1000, 2049, 4096, 8191, 16384, 32768)
_BATCHES = (1, 7, 33, 128, 257)


def _prefill(heads: int, value_heads: int, tokens: int, device: torch.device) -> Workload:
    return workload(Case((tokens,), heads=heads, value_heads=value_heads, decay=1.0), device)


def _decode(heads: int, value_heads: int, batch: int, device: torch.device) -> Workload:
    case = decoding(batch, heads=heads, value_heads=value_heads, decay=1.0, **ENGINE_DECODE)
    return workload(case, device)


SWEEP: Benchmarks = {
    point(f"{phase}_qwen3.5_k{keys}_v{values}", count): partial(make, keys, values, count)
    for phase, make, counts in (("prefill", _prefill, _LENGTHS), ("decode", _decode, _BATCHES))
    for keys, values in _HEADS
    for count in counts
}
