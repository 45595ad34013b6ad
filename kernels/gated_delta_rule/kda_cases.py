"""Shapes and inputs of Kimi delta attention. Its tolerances are the gated delta rule's."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F

from kernels.gated_delta_rule import cases
from kernels.gated_delta_rule.cases import RAW, Case, Inputs

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class KdaCase(Case):
    value_heads: int = 1  # always `heads`
    lower_bound: float | None = None


def make_inputs(case: KdaCase, device: torch.device, seed: int = 0) -> Inputs:
    """Within a head, some channels forget in a few tokens, and others last for many chunks."""
    inputs = cases.make_inputs(replace(case, value_heads=case.heads), device, seed)
    generator = torch.Generator().manual_seed(seed)
    g = torch.randn(inputs["q"].shape, generator=generator)
    a_log = torch.rand(case.heads, generator=generator) - 0.5
    bias = 8 * torch.rand(case.heads, case.key_dim, generator=generator) - 9
    gates = {"g": -a_log.exp()[:, None] * F.softplus(g + bias)}
    if case.raw_gates:
        gates = {"g": g, "A_log": a_log, "dt_bias": bias.flatten()}
    for name, x in gates.items():
        inputs[name] = x.to(device, case.dtype if name in case.narrow else _FP32)
    return inputs if case.lower_bound is None else inputs | {"lower_bound": case.lower_bound}


_ENGINE = KdaCase(state="pool", v_first=True, narrow=("g", "beta"), lower_bound=-5.0, **RAW)
_FP16_POOL = KdaCase(
    dtype=_FP16,
    narrow=("g", "beta", "A_log", "dt_bias"),
    index_dtype=torch.int64,
    state="pool",
    state_dtype=_FP16,
    **RAW,
)


def _decoding(case: KdaCase, batch: int, tokens: int) -> KdaCase:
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
    "decode": _decoding(KdaCase(state_dtype=_BF16), 2, 1),
    "decode_engine": _decoding(_ENGINE, 3, 1),
    "decode_fp16": _decoding(_FP16_POOL, 2, 3),
    "decode_k21_v37": _decoding(KdaCase(heads=2, key_dim=21, value_dim=37, **RAW), 1, 2),
}
