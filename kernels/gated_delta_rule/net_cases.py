"""Shapes and inputs of the gated delta net, shared by its tests and its benchmarks."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.gated_delta_rule import net_reference
from kernels.workload import Benchmarks, Step, Workload

# The keyword arguments of `gated_delta_step`, or of the prefill if "has_initial_state" is among
# them. There `cu_seqlens` stands for the plan.
Inputs = dict[str, Any]

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
EITHER_DTYPE = ("g", "beta", "conv_weight", "conv_bias", "A_log", "dt_bias", "norm_weight")


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (1, 1, 1)
    prefill: bool = False  # in which every second sequence is new
    checkpoints: tuple[int, ...] = ()  # a prefill's offsets
    drafts: int = 0  # S, or 0 for indices of one axis and no bounds
    records: bool = False  # in place of a row for each draft
    heads: int = 1
    value_heads: int = 2
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = _BF16
    wide: tuple[str, ...] = ("A_log",)  # those of `EITHER_DTYPE`, and conv_state, that are fp32
    state_dtype: torch.dtype = _FP32
    index_dtype: torch.dtype = torch.int32
    channels_last: bool = True  # conv_state as vLLM stores it
    spare_columns: int = 0  # of conv_state
    bias: bool = False
    activation: str = "silu"
    decay: float = 0.1  # 1 is a freshly initialised layer

    @property
    def channels(self) -> int:
        return 2 * self.heads * self.key_dim + self.value_heads * self.value_dim


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """Signed data, with tokens as slices of two projections. The pools have two rows to spare."""
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(torch.randn, generator=generator, device=device)
    uniform = partial(torch.rand, generator=generator, device=device)
    integers = partial(torch.tensor, dtype=case.index_dtype, device=device)
    sequences, tokens, slots = len(case.lengths), sum(case.lengths), max(case.drafts, 1)
    heads, channels, rows = case.value_heads, case.channels, sequences * slots + 2
    rows += len(case.checkpoints)

    qkvz = normal(tokens, channels + heads * case.value_dim).to(case.dtype)
    gates = normal(tokens, 2 * heads).to(case.dtype)
    history = normal(rows, 2 + slots + case.spare_columns, channels).mT
    floats: dict[str, Tensor] = {
        "g": gates[:, heads:],
        "beta": gates[:, :heads],
        "conv_weight": normal(channels, 4) / 2,
        "A_log": (case.decay * (0.01 + 16 * uniform(heads))).log(),
        "dt_bias": (1e-3 * 100 ** uniform(heads)).expm1().log(),
        "norm_weight": 1 + normal(case.value_dim) / 4,
        "conv_state": history if case.channels_last else history.contiguous(),
    }
    if case.bias:
        floats["conv_bias"] = normal(channels) / 2
    order = torch.randperm(rows, generator=generator, device=device).to(case.index_dtype)
    inputs: Inputs = {
        "qkv": qkvz[:, :channels],
        "z": qkvz[:, channels:].unflatten(1, (heads, case.value_dim)),
        **{name: x.to(_FP32 if name in case.wide else case.dtype) for name, x in floats.items()},
        "state": normal(rows, heads, case.value_dim, case.key_dim).mul_(0.3).to(case.state_dtype),
        "state_indices": order[:sequences],
        "eps": 1e-6,
        "gate_activation": case.activation,
    }
    if case.drafts or case.prefill:
        inputs["cu_seqlens"] = integers([0, *accumulate(case.lengths)])
    if case.prefill:
        inputs["has_initial_state"] = torch.arange(seed, seed + sequences, device=device) % 2 == 0
    if case.checkpoints:
        inputs["checkpoint_offsets"] = integers(case.checkpoints)
        inputs["checkpoint_indices"] = order[sequences : 2 * sequences]
    if case.drafts:
        inputs["state_indices"] = order[: sequences * slots].view(sequences, slots)
        accepted = [1 + (n + seed + 1) % slots for n in range(sequences)]
        inputs["num_accepted_tokens"] = integers(accepted)
    if case.records:
        keys = normal(rows, slots - 1, case.heads * case.key_dim) / max(case.key_dim, 1) ** 0.5
        parts = (
            keys,
            normal(rows, slots - 1, heads * case.value_dim),
            uniform(rows, slots - 1, heads),
        )
        inputs |= {"draft_records": torch.cat(parts, dim=2), "state_indices": order[:sequences]}
    return inputs


def is_prefill(inputs: Inputs) -> bool:
    return "has_initial_state" in inputs


def op_for(tilewright: ModuleType, inputs: Inputs) -> Any:
    """A prefill comes with the plan of these inputs' `cu_seqlens`, unless it is given another."""
    if not is_prefill(inputs):
        return tilewright.gated_delta_step
    bounds = inputs["cu_seqlens"]
    own = inputs.get("plan") or tilewright.GatedDeltaPlan.build(bounds.tolist(), bounds.device)

    def prefill(cu_seqlens: Tensor, plan: Any = own, **arguments: Any) -> Tensor:
        return tilewright.gated_delta_prefill(**arguments, plan=plan)

    return prefill


def expected(inputs: Inputs, dtype: torch.dtype = torch.float64) -> net_reference.Result:
    arguments = {name: x for name, x in inputs.items() if name not in ("out", "plan")}
    if is_prefill(inputs):
        return net_reference.gated_delta_prefill(**arguments, dtype=dtype)
    return net_reference.gated_delta_step(**arguments, dtype=dtype)


_UNUSUAL: dict[str, Any] = {
    "wide": (*EITHER_DTYPE, "conv_state"),
    "index_dtype": torch.int64,
    "channels_last": False,
    "spare_columns": 2,
    "bias": True,
    "activation": "sigmoid",
}

# Between them, these reach every option at K = V = 128, which every back end serves.
PATHS = {
    "step": Case(),
    "step_unusual": Case(heads=2, value_heads=2, dtype=_FP16, state_dtype=_BF16, **_UNUSUAL),
    "drafts": Case((4, 0, 1, 3), drafts=4, heads=2, value_heads=4),
    "drafts_narrow": Case((2, 3), drafts=3, dtype=_FP16, state_dtype=_FP16, wide=(), bias=True),
    "drafts_unusual": Case((8, 2), drafts=8, value_heads=3, state_dtype=_BF16, **_UNUSUAL),
    "records": Case((4, 0, 1, 3, 0), drafts=4, records=True, heads=2, value_heads=4),
    "records_unusual": Case(
        (8, 2), drafts=8, records=True, value_heads=3, dtype=_FP16, state_dtype=_BF16, **_UNUSUAL
    ),
    "prefill": Case((70, 2, 1, 0), prefill=True, checkpoints=(64, 0, 64, 0)),
    "prefill_unusual": Case(
        (3, 64), prefill=True, checkpoints=(3, 64), dtype=_FP16, state_dtype=_FP16, **_UNUSUAL
    ),
}

# Other head sizes and fp32, for the back ends that serve every shape.
SHAPES = {
    "step_k21_v5_fp32": Case((2, 1), drafts=2, key_dim=21, value_dim=5, dtype=_FP32),
    "step_k256_v100": Case((1,), value_heads=1, key_dim=256, value_dim=100),
    "step_k8_v256": Case((2,), drafts=2, value_heads=1, key_dim=8, value_dim=256),
    "records_k21_v200": Case((3, 0), drafts=3, records=True, key_dim=21, value_dim=200),
    "prefill_k21_v5_fp32": Case((20,), prefill=True, heads=2, key_dim=21, value_dim=5, dtype=_FP32),
    "prefill_k256_v40": Case((9,), prefill=True, value_heads=1, key_dim=256, value_dim=40),
}


def _ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    run = partial(op_for(tilewright, inputs), **inputs, backend=backend)
    return lambda: (run(), inputs["conv_state"], inputs["state"])


def workload(case: Case, device: torch.device) -> Workload:
    tokens, sequences, heads = sum(case.lengths), len(case.lengths), case.value_heads
    size, saved = case.key_dim * case.value_dim, sum(offset > 0 for offset in case.checkpoints)
    written = sequences if case.records else tokens
    rows = sequences + (sequences // 2 + saved if case.prefill else written)
    per_token = 2 * (case.channels + 2 * heads * (case.value_dim + 1))
    within_chunk = 2 * 64 * (case.key_dim + case.value_dim) if case.prefill else 0
    return Workload(
        bytes_moved=tokens * per_token + 4 * rows * heads * size + 12 * sequences * case.channels,
        flops=tokens * heads * (6 * size + within_chunk),
        inputs=partial(make_inputs, case, device),
        ours=_ours,
        plain=lambda inputs: partial(expected, inputs, _FP32),
        expected=expected,
        tolerance=1e-2 if case.prefill else 4e-3,
    )


_QWEN3_NEXT: dict[str, Any] = {"heads": 16, "value_heads": 32, "decay": 1.0}
_MIXED = (7001, 4099, 2500, 1500, 777, 300, 130, 64, 12, 1)

BENCHMARK_CASES = {
    "net_prefill_1x8192_h32": Case((8192,), prefill=True, **_QWEN3_NEXT),
    "net_prefill_mixed_cached_h32": Case(
        _MIXED, prefill=True, checkpoints=tuple(n // 512 * 512 for n in _MIXED), **_QWEN3_NEXT
    ),
    "net_step_b1_h32": Case((1,), **_QWEN3_NEXT),
    "net_step_b16_h32": Case((1,) * 16, **_QWEN3_NEXT),
    "net_step_b128_h32": Case((1,) * 128, **_QWEN3_NEXT),
    "net_step_b16_drafts4_h32": Case((4,) * 16, drafts=4, **_QWEN3_NEXT),
    "net_step_b16_records4_h32": Case((4,) * 16, drafts=4, records=True, **_QWEN3_NEXT),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in BENCHMARK_CASES.items()}
