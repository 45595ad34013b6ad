"""Shapes, inputs and benchmarks of Kimi delta attention. Its tolerances are the delta rule's."""

from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F

from kernels.gated_delta_rule import cases, kda_reference
from kernels.gated_delta_rule.cases import RAW, Case, Inputs
from kernels.workload import Benchmarks, Outputs, Step, Workload

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class KdaCase(Case):
    value_heads: int = 1  # always `heads`
    lower_bound: float | None = None


def make_inputs(
    case: KdaCase, device: torch.device, seed: int = 0, portable: bool = True
) -> Inputs:
    """Within a head, some channels forget in a few tokens, and others last for many chunks."""
    inputs = cases.make_inputs(replace(case, value_heads=case.heads), device, seed, portable)
    generator = torch.Generator("cpu" if portable else device).manual_seed(seed)
    g = torch.randn(inputs["q"].shape, generator=generator, device=generator.device)
    a_log = torch.rand(case.heads, generator=generator, device=generator.device) - 0.5
    bias = (
        8 * torch.rand(case.heads, case.key_dim, generator=generator, device=generator.device) - 9
    )
    gates = {"g": -a_log.exp()[:, None] * F.softplus(g + bias)}
    if case.raw_gates:
        gates = {"g": g, "A_log": a_log, "dt_bias": bias.flatten()}
    for name, x in gates.items():
        inputs[name] = x.to(device, case.dtype if name in case.narrow else _FP32)
    return inputs if case.lower_bound is None else inputs | {"lower_bound": case.lower_bound}


def op_for(tilewright: ModuleType, inputs: Inputs) -> Any:
    return tilewright.recurrent_kda if "state" in inputs else tilewright.chunk_kda


_ENGINE = KdaCase(state="pool", v_first=True, narrow=("g", "beta"), lower_bound=-5.0, **RAW)
_FP16_POOL = KdaCase(
    dtype=_FP16,
    narrow=("g", "beta", "A_log", "dt_bias"),
    index_dtype=torch.int64,
    state="pool",
    state_dtype=_FP16,
    **RAW,
)


def decoding(case: KdaCase, batch: int, tokens: int) -> KdaCase:
    return replace(case, lengths=(tokens,) * batch, packed=False, decode=True)


# Between them, these reach every option.
PATHS = {
    "plain": KdaCase(),
    "engine": _ENGINE,
    "bare": KdaCase((66,), packed=False, state=None, final=False, heads=2, lower_bound=-9.0, **RAW),
    "dense": KdaCase((65, 65), packed=False, state="pool", state_dtype=_BF16, raw_gates=True),
    "fp16": _FP16_POOL,
    "k21_v37_fp32": KdaCase((66,), heads=2, key_dim=21, value_dim=37, dtype=_FP32, **RAW),
    "k256_v8": replace(_ENGINE, lengths=(66,), key_dim=256, value_dim=8),
    "decode": decoding(KdaCase(state_dtype=_BF16), 2, 1),
    "decode_engine": decoding(_ENGINE, 3, 1),
    "decode_fp16": decoding(_FP16_POOL, 2, 3),
    "decode_k21_v37": decoding(KdaCase(heads=2, key_dim=21, value_dim=37, **RAW), 1, 2),
}


def _expected(inputs: Inputs) -> Outputs:
    return kda_reference.kda(**cases.for_reference(inputs), rule=kda_reference.chunk_by_chunk)


def _plain(inputs: Inputs) -> Step:
    """The oracle's own operations, in fp32. It goes token by token, in a prefill too."""
    return partial(kda_reference.kda, **cases.for_reference(inputs), dtype=_FP32)


def workload(case: KdaCase, device: torch.device) -> Workload:
    """The delta rule's work, with its two fp32 gates traded for K + 1 of 16 bits."""
    rule = cases.workload(replace(case, value_heads=case.heads), device)
    return replace(
        rule,
        bytes_moved=rule.bytes_moved + sum(case.lengths) * case.heads * (2 * case.key_dim - 6),
        inputs=partial(make_inputs, case, device, portable=False),
        ours=partial(cases.ours, op_for),
        plain=_plain,
        expected=_expected,
        tolerance=rule.tolerance if case.decode else cases.PREFILL_TOLERANCE[case.dtype],
    )


KIMI = replace(_ENGINE, heads=32, state="given")
_MIXED = (7001, 4099, 2500, 1500, 777, 300, 130, 64, 12, 1)

BENCHMARK_CASES = {
    "kda_prefill_1x8192_h32": replace(KIMI, lengths=(8192,)),
    "kda_prefill_1x8192_h32_unbounded": replace(KIMI, lengths=(8192,), lower_bound=None),
    "kda_prefill_mixed_16384_h32": replace(KIMI, lengths=_MIXED),
    "kda_decode_b1_h32": decoding(KIMI, 1, 1),
    "kda_decode_b16_h32": decoding(KIMI, 16, 1),
    "kda_decode_b128_h32": decoding(KIMI, 128, 1),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in BENCHMARK_CASES.items()}
