"""Shapes, inputs and tolerances of QK-norm + RoPE, shared by its tests and its benchmarks."""

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.qknorm_rope import reference
from kernels.workload import Benchmarks, Outputs, Step, Workload

# The keyword arguments of `qknorm_rope`, or of `qknorm_rope_store` if "slots" is among them.
Inputs = dict[str, Any]

STORE_ONLY = ("v", "k_cache", "v_cache", "slots", "k_scale", "v_scale")

# What fp32 arithmetic may lose before the last rounding, relative to the terms that it adds.
FP32_SLACK = 2.0**-19


@dataclass(frozen=True)
class Case:
    tokens: int = 5
    q_heads: int = 4
    k_heads: int = 2
    head_dim: int = 128
    rope_dim: int | None = None  # None: the whole head
    is_neox: bool = True
    dtype: torch.dtype = torch.bfloat16
    fp32: tuple[str, ...] = ("cos_sin_cache",)  # of the table and the weights; the rest are `dtype`
    absent: tuple[str, ...] = ()  # of the weights
    index_dtype: torch.dtype = torch.int64
    max_position: int = 256
    eps: float = 1e-6
    weight_offset: float = 0.0
    round_norm: bool = False
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False
    cache_dtype: torch.dtype | None = None  # None: no cache write
    block_size: int = 16
    k_scale: float | None = None
    v_scale: float | None = None
    scales_on_device: bool = False

    @property
    def rotated(self) -> int:
        return self.head_dim if self.rope_dim is None else self.rope_dim


@lru_cache(maxsize=4)
def rope_table(length: int, rope_dim: int, device: torch.device) -> Tensor:
    """The fp32 cosines and sines for base 10000. Callers share it, so none may write to it."""
    exponents = torch.arange(rope_dim // 2, device=device) * 2 / rope_dim
    angles = torch.outer(torch.arange(length, device=device), 10000.0**-exponents)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """Signed data, with q, k and v as slices of one tensor.

    Heads differ in size by up to 2^10, so that eps decides the norm of some and not of others.
    """
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(torch.randn, generator=generator, device=device)
    integers = partial(torch.randint, generator=generator, device=device)

    heads = [case.q_heads, case.k_heads, case.k_heads]
    sizes = 2.0 ** integers(-8, 3, (case.tokens, sum(heads), 1))
    qkv = normal(case.tokens, sum(heads), case.head_dim).mul_(sizes).to(case.dtype)
    q, k, v = qkv.split(heads, dim=1)
    rows = () if case.mrope_section is None else (3,)
    coefficients = {
        "q_weight": normal(case.head_dim),
        "k_weight": normal(case.head_dim),
        "cos_sin_cache": rope_table(case.max_position, case.rotated, device),
    }
    inputs = {
        "q": q,
        "k": k,
        **{name: x if name in case.fp32 else x.to(case.dtype) for name, x in coefficients.items()},
        **dict.fromkeys(case.absent),
        "positions": integers(case.max_position, (*rows, case.tokens), dtype=case.index_dtype),
        "is_neox": case.is_neox,
        "eps": case.eps,
        "weight_offset": case.weight_offset,
        "round_norm": case.round_norm,
        "mrope_section": case.mrope_section,
        "mrope_interleaved": case.mrope_interleaved,
    }
    if case.cache_dtype is None:
        return inputs
    blocks = case.tokens // case.block_size + 2
    shape = (blocks, case.block_size, case.k_heads, case.head_dim)
    slots = torch.randperm(blocks * case.block_size, generator=generator, device=device)
    scale = partial(torch.tensor, device=device) if case.scales_on_device else lambda value: value
    return inputs | {
        "v": v,
        "k_cache": normal(shape).to(case.cache_dtype),
        "v_cache": normal(shape).to(case.cache_dtype),
        "slots": slots[: case.tokens].to(case.index_dtype),
        "k_scale": scale(case.k_scale),
        "v_scale": scale(case.v_scale),
    }


def op_for(tilewright: ModuleType, inputs: Inputs) -> Any:
    return tilewright.qknorm_rope_store if "slots" in inputs else tilewright.qknorm_rope


def some_tokens(inputs: Inputs, tokens: slice) -> Inputs:
    """The same call on views of these tokens alone."""
    views = {name: inputs[name][tokens] for name in ("q", "k", "v", "slots") if name in inputs}
    return inputs | views | {"positions": inputs["positions"][..., tokens]}


def without_store(inputs: Inputs) -> Inputs:
    return {name: value for name, value in inputs.items() if name not in STORE_ONLY}


def look_up(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    names = ("cos_sin_cache", "positions", "mrope_section", "mrope_interleaved")
    return reference.look_up(*(inputs[name] for name in names))


def right_range(inputs: Inputs, name: str) -> tuple[Tensor, Tensor]:
    """The least and the greatest right value of each element of a live token's new "q" or "k".

    They are the roundings of the exact value less and plus what fp32 may lose, so nearly always the
    same number. With `round_norm`, a norm within that much of a tie may round either way.
    """
    x, is_neox = inputs[name], inputs["is_neox"]
    _, cos, sin = look_up(inputs)
    normed = reference.rms_norm(x, inputs[f"{name}_weight"], inputs["eps"], inputs["weight_offset"])
    doubt = FP32_SLACK * normed.abs()
    if inputs["round_norm"]:
        doubt += ((normed + doubt).to(x.dtype).double() - (normed - doubt).to(x.dtype)).abs()
        normed = normed.to(x.dtype).double()
    exact = reference.rope(normed, cos, sin, is_neox)
    slack = spread(doubt, cos, sin, is_neox)
    return (exact - slack).to(x.dtype), (exact + slack).to(x.dtype)


def spread(errors: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    """The most that a rotation can make of `errors` in its input."""
    first, second = reference.pairs(cos.shape[-1], is_neox)
    turned = errors.clone()
    turned[..., first] = errors[..., first] * cos.abs() + errors[..., second] * sin.abs()
    turned[..., second] = errors[..., second] * cos.abs() + errors[..., first] * sin.abs()
    return turned


_FP16, _FP8 = torch.float16, reference.FP8
_ALL_FP32 = ("q_weight", "k_weight", "cos_sin_cache")

# Between them, these reach every option, and the vector and general paths of every back end.
PATHS = {
    "qwen3": Case(),
    "flux": Case(is_neox=False),
    "d64_fp16": Case(head_dim=64, dtype=_FP16, is_neox=False, index_dtype=torch.int32),
    "d80_rope32": Case(head_dim=80, rope_dim=32, round_norm=True, eps=1e-3),
    "d96_rope24": Case(head_dim=96, rope_dim=24, is_neox=False, fp32=_ALL_FP32),
    "d72_rope40": Case(head_dim=72, rope_dim=40, weight_offset=-0.5),
    "d256_gemma": Case(head_dim=256, rope_dim=64, weight_offset=1.0, fp32=("q_weight",)),
    "d512_fp16": Case(head_dim=512, dtype=_FP16, round_norm=True, fp32=()),
    "d2": Case(head_dim=2, is_neox=False),
    "d510_rope254": Case(head_dim=510, rope_dim=254, dtype=_FP16, fp32=("k_weight",)),
    "d72_k_norm_alone": Case(head_dim=72, rope_dim=40, weight_offset=1.0, absent=("q_weight",)),
    "mrope_runs": Case(mrope_section=(15, 26, 23)),
    "mrope_turns": Case(
        rope_dim=64, is_neox=False, mrope_section=(11, 11, 10), mrope_interleaved=True
    ),
    "store_bf16": Case(cache_dtype=torch.bfloat16),
    "store_llama": Case(cache_dtype=torch.bfloat16, fp32=(), absent=("q_weight", "k_weight")),
    "store_fp16": Case(head_dim=96, rope_dim=48, dtype=_FP16, is_neox=False, cache_dtype=_FP16),
    "store_bf16_as_fp16": Case(head_dim=16, is_neox=False, cache_dtype=_FP16, block_size=1),
    "store_fp16_as_bf16": Case(head_dim=64, dtype=_FP16, cache_dtype=torch.bfloat16, block_size=3),
    "store_fp8": Case(cache_dtype=_FP8, k_scale=0.004, v_scale=0.3),
    "store_fp8_mrope": Case(
        rope_dim=64,
        mrope_section=(11, 11, 10),
        mrope_interleaved=True,
        cache_dtype=_FP8,
        k_scale=0.7,
        v_scale=0.02,
        scales_on_device=True,
    ),
    "store_d70": Case(
        head_dim=70,
        rope_dim=30,
        index_dtype=torch.int32,
        mrope_section=(4, 5, 6),
        round_norm=True,
        cache_dtype=torch.bfloat16,
    ),
    "store_d6_fp8": Case(head_dim=6, rope_dim=2, dtype=_FP16, is_neox=False, cache_dtype=_FP8),
}

# SGLang's test grid is each of these cases at each of these token counts.
SGLANG_TOKENS = sorted({2**n + extra for n in range(13) for extra in (0, 1)})
SGLANG_CASES = [
    Case(1, heads, heads, head_dim, rope_dim, is_neox, index_dtype=index, max_position=131072)
    for rope_dim, head_dim in itertools.combinations_with_replacement((64, 128, 256), 2)
    for heads in (8, 16, 24, 32)
    for is_neox in (True, False)
    for index in (torch.int32, torch.int64)
]


def _written(inputs: Inputs) -> list[Tensor]:
    return [inputs[name] for name in ("q", "k", "k_cache", "v_cache") if name in inputs]


def _ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    run, written = partial(op_for(tilewright, inputs), **inputs, backend=backend), _written(inputs)

    def step() -> Outputs:
        run()
        return written

    return step


def _plain(inputs: Inputs) -> Step:
    """The separate ops of an unfused model, for calls with no padding and default options."""
    first, second = reference.pairs(inputs["cos_sin_cache"].shape[1] // 2, inputs["is_neox"])

    def step() -> Outputs:
        cos, sin = inputs["cos_sin_cache"][inputs["positions"], None].chunk(2, dim=-1)
        for name in "qk":
            x = inputs[name]
            normed = torch.rms_norm(x, x.shape[-1:], inputs[f"{name}_weight"], inputs["eps"])
            a, b = normed[..., first], normed[..., second]
            a[:], b[:] = a * cos - b * sin, b * cos + a * sin
            x.copy_(normed)
        if "slots" in inputs:
            for name in "kv":
                inputs[f"{name}_cache"].flatten(0, 1)[inputs["slots"]] = inputs[name]
        return _written(inputs)

    return step


def _expected(inputs: Inputs) -> Outputs:
    q, k = reference.qknorm_rope(**without_store(inputs))
    if "slots" not in inputs:
        return q, k
    write = partial(reference.write, slots=inputs["slots"], live=look_up(inputs)[0], scale=None)
    return q, k, write(inputs["k_cache"], k), write(inputs["v_cache"], inputs["v"])


def workload(case: Case, device: torch.device) -> Workload:
    case = replace(case, max_position=131072)
    heads = case.q_heads + case.k_heads
    heads_moved = 2 * heads + (3 * case.k_heads if case.cache_dtype else 0)
    return Workload(
        bytes_moved=case.tokens * (2 * heads_moved * case.head_dim + 4 * case.rotated),
        flops=case.tokens * heads * (4 * case.head_dim + 3 * case.rotated),
        inputs=partial(make_inputs, case, device),
        ours=_ours,
        plain=_plain,
        expected=_expected,
        tolerance=3e-3,
    )


_BENCHMARK_CASES = {
    "qwen3_t1": Case(1, 32, 8),
    "qwen3_t128": Case(128, 32, 8),
    "qwen3_t8192": Case(8192, 32, 8),
    "flux_t4608": Case(4608, 24, 24, is_neox=False),
    "d64_t4096": Case(4096, 32, 32, head_dim=64, is_neox=False),
    "d256_partial_t8192": Case(8192, 16, 2, head_dim=256, rope_dim=64),
    "qwen3_store_t1": Case(1, 32, 8, cache_dtype=torch.bfloat16),
    "qwen3_store_t128": Case(128, 32, 8, cache_dtype=torch.bfloat16),
    "qwen3_store_t8192": Case(8192, 32, 8, cache_dtype=torch.bfloat16),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in _BENCHMARK_CASES.items()}
