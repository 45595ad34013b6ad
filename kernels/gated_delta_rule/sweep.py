"""The delta rule's sweep: Qwen3.5's heads, in the prefill of one sequence and in decode."""

from dataclasses import replace
from functools import partial

from kernels.gated_delta_rule.cases import ENGINE_DECODE, Case, decoding, workload
from kernels.workload import Benchmarks, point

_HEADS = ((16, 48), (16, 64), (2, 8))  # of keys and of values
_LENGTHS = (1, 63, 257, 1000, 2049, 4096, 8191, 16384, 32768)
_BATCHES = (1, 7, 33, 128, 257)

_PHASES = {
    "prefill": {tokens: Case((tokens,), decay=1.0) for tokens in _LENGTHS},
    "decode": {batch: decoding(batch, decay=1.0, **ENGINE_DECODE) for batch in _BATCHES},
}

SWEEP: Benchmarks = {
    point(f"{phase}_qwen3.5_k{k}_v{v}", n): partial(workload, replace(case, heads=k, value_heads=v))
    for phase, cases in _PHASES.items()
    for k, v in _HEADS
    for n, case in cases.items()
}
