"""The sweep of the delta rule, its whole layer and KDA: the prefill of one sequence, and decode."""

from dataclasses import replace
from functools import partial

from kernels.gated_delta_rule import kda_cases, net_cases
from kernels.gated_delta_rule.cases import ENGINE_DECODE, Case, decoding, workload
from kernels.workload import TOKENS, Benchmarks, point

_HEADS = ((16, 48), (16, 64), (2, 8))  # of keys and of values
_NET_HEADS = ((16, 32), (16, 48), (4, 16), (2, 4))
_LENGTHS = (1, 63, 257, 1000, 2049, 4096, 8191, 16384, 32768)
_BATCHES = (1, 7, 33, 128, 257)

_PHASES = {
    "prefill": {tokens: Case((tokens,), decay=1.0) for tokens in _LENGTHS},
    "decode": {batch: decoding(batch, decay=1.0, **ENGINE_DECODE) for batch in _BATCHES},
}
_NET_PHASES = {
    "prefill": {tokens: net_cases.Case((tokens,), prefill=True, decay=1.0) for tokens in TOKENS},
    "step": {batch: net_cases.Case((1,) * batch, decay=1.0) for batch in _BATCHES},
}
_KIMI = {
    f"{name}_tp{ways}" + "_unbounded" * (bound is None): replace(
        kda_cases.KIMI, heads=heads // ways, lower_bound=bound
    )
    for name, heads, bound, shards in (("kimi48b", 32, None, (1, 8)), ("kimi_k3", 96, -5.0, (4, 8)))
    for ways in shards
}

SWEEP: Benchmarks = {
    **{
        point(f"{phase}_qwen3.5_k{k}_v{v}", n): partial(
            workload, replace(case, heads=k, value_heads=v)
        )
        for phase, cases in _PHASES.items()
        for k, v in _HEADS
        for n, case in cases.items()
    },
    **{
        point(f"net_{phase}_qwen3.5_k{k}_v{v}", n): partial(
            net_cases.workload, replace(case, heads=k, value_heads=v)
        )
        for phase, cases in _NET_PHASES.items()
        for k, v in _NET_HEADS
        for n, case in cases.items()
    },
    **{
        point(f"kda_prefill_{name}", n): partial(kda_cases.workload, replace(case, lengths=(n,)))
        for name, case in _KIMI.items()
        for n in TOKENS
    },
    **{
        point(f"kda_decode_{name}", n): partial(kda_cases.workload, kda_cases.decoding(case, n, 1))
        for name, case in _KIMI.items()
        for n in _BATCHES
    },
}
