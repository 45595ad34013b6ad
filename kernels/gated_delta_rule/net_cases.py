"""Shapes and inputs of the gated delta net, shared by its tests and its benchmarks."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.gated_delta_rule import net_reference

# The keyword arguments of `gated_delta_step`.
Inputs = dict[str, Any]

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32
EITHER_DTYPE = ("g", "beta", "conv_weight", "conv_bias", "A_log", "dt_bias", "norm_weight")


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (1, 1, 1)
    drafts: int = 0  # S, or 0 for indices of one axis and no bounds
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
    if case.drafts:
        inputs["state_indices"] = order[: sequences * slots].view(sequences, slots)
        inputs["cu_seqlens"] = integers([0, *accumulate(case.lengths)])
        accepted = [1 + (n + seed + 1) % slots for n in range(sequences)]
        inputs["num_accepted_tokens"] = integers(accepted)
    return inputs


def op_for(tilewright: ModuleType, inputs: Inputs) -> Any:
    return tilewright.gated_delta_step


def expected(inputs: Inputs, dtype: torch.dtype = torch.float64) -> net_reference.Result:
    arguments = {name: x for name, x in inputs.items() if name != "out"}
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
}

# Other head sizes and fp32, for the back ends that serve every shape.
SHAPES = {
    "step_k21_v5_fp32": Case((2, 1), drafts=2, key_dim=21, value_dim=5, dtype=_FP32),
    "step_k256_v100": Case((1,), value_heads=1, key_dim=256, value_dim=100),
    "step_k8_v256": Case((2,), drafts=2, value_heads=1, key_dim=8, value_dim=256),
}
