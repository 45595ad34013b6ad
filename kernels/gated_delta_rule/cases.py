"""Shapes, inputs and tolerances of the gated delta rule, shared by its tests and its benchmarks."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.gated_delta_rule import reference
from kernels.workload import Benchmarks, Outputs, Step, Workload

# The keyword arguments of `chunk_gated_delta_rule`, or of the decode step if "state" is among them.
Inputs = dict[str, Any]

_BF16, _FP16, _FP32 = torch.bfloat16, torch.float16, torch.float32

# The largest error, in L2 norms and relative to the whole tensor, by the inputs' dtype.
PREFILL_TOLERANCE = {_BF16: 1e-2, _FP16: 2e-3, _FP32: 5e-5}
# The same for a result that is computed in fp32 and rounded once, by its own dtype.
ROUNDING_TOLERANCE = {_BF16: 4e-3, _FP16: 6e-4, _FP32: 5e-5}
# One token's output, or one head's state, may be off by this many times as much.
ROW_FACTOR = 3

_MAX_DRAWN_ON_CPU = 1 << 22


@dataclass(frozen=True)
class Case:
    lengths: tuple[int, ...] = (70, 0, 3)
    packed: bool = True  # if not, the lengths are equal
    decode: bool = False
    heads: int = 1
    value_heads: int = 2
    key_dim: int = 128
    value_dim: int = 128
    dtype: torch.dtype = _BF16
    narrow: tuple[str, ...] = ()  # of g, beta, A_log and dt_bias; the rest are fp32
    index_dtype: torch.dtype = torch.int32
    state: str | None = "given"  # or "pool"
    state_dtype: torch.dtype = _FP32
    v_first: bool = False
    final: bool = True
    l2_norm: bool = False
    raw_gates: bool = False
    raw_beta: bool = False
    decay: float = 0.1  # 1 is a freshly initialised layer, which forgets within a chunk or two
    beta_shift: float = (
        0.0  # the rule also forgets by overwriting: at -4, after thousands of tokens
    )


def decoding(batch: int, tokens: int = 1, **fields: Any) -> Case:
    return Case((tokens,) * batch, packed=False, decode=True, **fields)


def make_inputs(case: Case, device: torch.device, seed: int = 0, portable: bool = True) -> Inputs:
    """Signed data, with q, k and v as slices of one tensor. A pool has two rows to spare.

    If `portable`, a small case is drawn on the CPU, which is slow, to be the same on every device.
    """
    sequences, heads = len(case.lengths), case.value_heads
    tokens = (1, sum(case.lengths)) if case.packed else (sequences, max(case.lengths, default=1))
    small = (math.prod(tokens) + sequences * case.key_dim) * heads * 128 <= _MAX_DRAWN_ON_CPU
    generator = torch.Generator("cpu" if portable and small else device).manual_seed(seed)

    def draw(sampler: Any, *shape: int) -> Tensor:
        return sampler(*shape, generator=generator, device=generator.device).to(device)

    normal, uniform = partial(draw, torch.randn), partial(draw, torch.rand)
    q, k = F.normalize(normal(2, *tokens, case.heads, case.key_dim), dim=-1)
    if case.l2_norm:
        q, k = (x * 2 ** (8 * uniform(*x.shape[:3], 1) - 4) for x in (q, k))
    parts = [q, k, normal(*tokens, heads, case.value_dim)]
    fused = torch.cat([x.to(case.dtype).flatten(2) for x in parts], dim=2)
    slices = fused.split([x.shape[2:].numel() for x in parts], dim=2)
    inputs: Inputs = {n: s.view(x.shape) for n, s, x in zip("qkv", slices, parts, strict=True)}

    rate = case.decay * (0.01 + 16 * uniform(heads))
    bias = (1e-3 * 100 ** uniform(heads)).expm1().log()
    g, beta = normal(*tokens, heads), normal(*tokens, heads) + case.beta_shift
    gates = {"g": -rate * F.softplus(g + bias), "beta": beta if case.raw_beta else beta.sigmoid()}
    if case.raw_gates:
        gates |= {"g": g, "A_log": rate.log(), "dt_bias": bias}
    inputs |= {name: x.to(case.dtype) if name in case.narrow else x for name, x in gates.items()}
    inputs["use_qk_l2norm_in_kernel"] = case.l2_norm
    inputs["use_beta_sigmoid_in_kernel"] = case.raw_beta
    inputs["state_v_first"] = case.v_first

    if case.state is not None:
        rows = sequences + 2 * (case.state == "pool")
        sizes = (case.key_dim, case.value_dim)[:: -1 if case.v_first else 1]
        states = normal(rows, heads, *sizes).mul_(0.3).to(case.state_dtype)
        inputs["state" if case.decode else "initial_state"] = states
        if case.state == "pool":
            inputs["state_indices"] = draw(torch.randperm, rows)[:sequences].to(case.index_dtype)
    if case.packed:
        bounds = [0, *accumulate(case.lengths)]
        inputs["cu_seqlens"] = torch.tensor(bounds, dtype=case.index_dtype, device=device)
    return inputs if case.decode else inputs | {"output_final_state": case.final}


def op_for(tilewright: ModuleType, inputs: Inputs) -> Any:
    if "state" in inputs:
        return tilewright.recurrent_gated_delta_rule
    return tilewright.chunk_gated_delta_rule


def for_reference(inputs: Inputs) -> Inputs:
    """The same call, as arguments of `reference.gated_delta_rule`."""
    own = ("initial_state", "output_final_state", "cu_seqlens", "plan", "out")
    arguments = {name: x for name, x in inputs.items() if name not in own}
    if "initial_state" in inputs:
        arguments["state"] = inputs["initial_state"]
    if "cu_seqlens" in inputs:
        arguments["bounds"] = inputs["cu_seqlens"].clamp(0, inputs["q"].shape[1]).tolist()
    return arguments


RAW: dict[str, Any] = {"l2_norm": True, "raw_gates": True, "raw_beta": True}
_ALL_NARROW = ("g", "beta", "A_log", "dt_bias")
_BF16_POOL: dict[str, Any] = {"state": "pool", "state_dtype": _BF16}

# Between them, these reach every option at K = V = 128, which every back end serves.
PATHS = {
    "plain": Case(),
    "bare_fp16": Case((66,), packed=False, dtype=_FP16, state=None, final=False),
    "dense": Case((65, 65), packed=False, value_heads=1, v_first=True, l2_norm=True),
    "engine": Case(state="pool", v_first=True, final=False, narrow=("g", "beta"), **RAW),
    "engine_fp16": Case(
        dtype=_FP16, narrow=_ALL_NARROW, index_dtype=torch.int64, **_BF16_POOL, **RAW
    ),
    "grouped": Case((9, 20), heads=2, value_heads=6, raw_gates=True, narrow=("beta", "dt_bias")),
    "dense_pool": Case((5, 5, 5), packed=False, v_first=True, raw_beta=True, **_BF16_POOL),
    "decode": decoding(2),
    "decode_engine": decoding(3, state="pool", v_first=True, narrow=("g", "beta"), **RAW),
    "decode_fp16": decoding(
        3, 3, dtype=_FP16, narrow=_ALL_NARROW, index_dtype=torch.int64, **_BF16_POOL, **RAW
    ),
    "decode_8": decoding(1, 8, heads=2, value_heads=4, v_first=True, state_dtype=_BF16),
}

# Other head sizes and fp32, for the back ends that serve every shape.
SHAPES = {
    "k24_v40_fp32": Case(key_dim=24, value_dim=40, dtype=_FP32, state="pool", **RAW),
    "k21_v5": Case(key_dim=21, value_dim=5, dtype=_FP16, v_first=True, **_BF16_POOL),
    "k1_v3": Case((30,), key_dim=1, value_dim=3, dtype=_FP32),
    "k72_v256": Case((66,), value_heads=1, key_dim=72, value_dim=256, l2_norm=True),
    "k256_v100": Case((66,), value_heads=1, key_dim=256, value_dim=100, v_first=True),
    "k200_v8_fp32": Case((66,), value_heads=1, key_dim=200, value_dim=8, dtype=_FP32),
    "decode_k21_v5": decoding(3, 2, key_dim=21, value_dim=5, dtype=_FP16, **_BF16_POOL, **RAW),
    "decode_k256_v100": decoding(1, 2, key_dim=256, value_dim=100, v_first=True),
    "decode_k24_v256_fp32": decoding(1, 11, value_heads=1, key_dim=24, value_dim=256, dtype=_FP32),
}


def ours(find_op: Any, tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    run = partial(find_op(tilewright, inputs), **inputs, backend=backend)
    if "state" in inputs:
        return lambda: (run(), inputs["state"])
    bounds = inputs["cu_seqlens"]
    return partial(run, plan=tilewright.GatedDeltaPlan.build(bounds.tolist(), bounds.device))


def _plain(inputs: Inputs) -> Step:
    """The oracle's own operations, in fp32."""
    decode = "state" in inputs
    rule = reference.token_by_token if decode else reference.chunk_by_chunk
    return partial(reference.gated_delta_rule, **for_reference(inputs), rule=rule, dtype=_FP32)


def _expected(inputs: Inputs) -> Outputs:
    return reference.gated_delta_rule(**for_reference(inputs), rule=reference.chunk_by_chunk)


def workload(case: Case, device: torch.device) -> Workload:
    tokens, heads, size = sum(case.lengths), case.value_heads, case.key_dim * case.value_dim
    per_token = 4 * (case.heads * case.key_dim + heads * case.value_dim) + 8 * heads
    # Three products with the state, and in prefill the causal halves of four within a chunk.
    within_chunk = 0 if case.decode else 2 * 64 * (case.key_dim + case.value_dim)
    return Workload(
        bytes_moved=tokens * per_token + 8 * len(case.lengths) * heads * size,
        flops=tokens * heads * (6 * size + within_chunk),
        inputs=partial(make_inputs, case, device, portable=False),
        ours=partial(ours, op_for),
        plain=_plain,
        expected=_expected,
        tolerance=ROUNDING_TOLERANCE[case.dtype] if case.decode else 6e-3,
    )


_QWEN3_NEXT: dict[str, Any] = {"heads": 16, "value_heads": 32, "decay": 1.0}
_ONE_OF_FOUR_GPUS: dict[str, Any] = {"heads": 4, "value_heads": 8}
ENGINE_DECODE: dict[str, Any] = RAW | {"v_first": True, "narrow": ("g", "beta")}
_DECODE = _QWEN3_NEXT | ENGINE_DECODE

BENCHMARK_CASES = {
    "prefill_1x2048_h32": Case((2048,), **_QWEN3_NEXT),
    "prefill_1x8192_h32": Case((8192,), **_QWEN3_NEXT),
    "prefill_1x32768_h8": Case((32768,), **_ONE_OF_FOUR_GPUS, decay=1.0),
    "prefill_1x32768_h8_slow_decay": Case((32768,), **_ONE_OF_FOUR_GPUS, decay=1e-3),
    "prefill_1x327680_h8": Case((327680,), **_ONE_OF_FOUR_GPUS, decay=1.0),
    "prefill_mixed_16384_h32": Case(
        (7001, 4099, 2500, 1500, 777, 300, 130, 64, 12, 1), **_QWEN3_NEXT
    ),
    "prefill_64x256_h32": Case((256,) * 64, **_QWEN3_NEXT),
    "decode_b1_h32": decoding(1, **_DECODE),
    "decode_b16_h32": decoding(16, **_DECODE),
    "decode_b128_h32": decoding(128, **_DECODE),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in BENCHMARK_CASES.items()}
