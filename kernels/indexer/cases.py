"""The indexer's named shapes, shared by its tests and its benchmarks."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.indexer import checks, pages, plain, reference
from kernels.indexer import fp8 as fp8_format
from kernels.indexer.inputs import Case, Inputs, Search, make_inputs, make_search
from kernels.workload import Benchmarks, Outputs, Step, Workload, relative_error

DEEPSEEK = Case(tokens=8, hidden=7168, rank=1536, heads=64, page=128)
GLM5 = replace(DEEPSEEK, hidden=6144, rank=2048, heads=32, is_neox=False)

# Between them, these reach every option of the prolog with heads of 128.
PATHS = {
    "dense": Case(),
    "real_hadamard": Case(hadamard="real", norm_dtype=torch.float32, heads=3),
    "no_hadamard": Case(hadamard=None, index_dtype=torch.int32, page=3),
    "interleaved": Case(is_neox=False, hidden=256, eps=4.0),
    "whole_head_rotated": Case(rope=128, heads=1, page=1),
    "rope32_interleaved": Case(rope=32, is_neox=False, rank=256, page=128),
}

# Sizes that fill no tile.
ODD_SIZES = {
    "d6": Case(hidden=7, rank=5, heads=3, head_dim=6, rope=4),
    "d64_long_k": Case(hidden=100, rank=2500, heads=5, head_dim=64, rope=22, is_neox=False),
    "d200": Case(hidden=33, rank=65, heads=1, head_dim=200, rope=200),
}

# PyPTO's five tests, as (sequences, new tokens each, context).
UPSTREAM = [(4, 2, 65536), (8, 2, 65536), (1, 4096, 65536), (2, 4096, 65536), (128, 4, 8192)]


def deepseek_search(sequences: int, new: int, context: int) -> Search:
    return Search(((new, context),) * sequences, top_k=2048, heads=64, page=128)


def _prolog_cost(case: Case) -> dict[str, Any]:
    n, d, mixes = case.heads, case.head_dim, case.hadamard is not None
    weight_bytes = (case.rank + 4) * n * d + 2 * case.hidden * (d + n) + 4 * d * d * mixes
    byte_flops = 2 * case.rank * n * d
    bf16_flops = 2 * case.hidden * (d + n) + 2 * (n + 1) * d * d * mixes
    return {
        "bytes_moved": weight_bytes + case.tokens * (2 * case.hidden + case.rank + (n + 1) * d),
        "flops": case.tokens * (bf16_flops + byte_flops / 2),  # bytes run at twice the rate
    }


def prolog_workload(case: Case, device: torch.device) -> Workload:
    case = replace(case, blocks=512)

    def inputs() -> Inputs:
        made = make_inputs(case, device)
        for name in ("k_cache", "k_scale_cache"):
            made[name].zero_()  # so that the error is that of the new rows alone
        return made

    def ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
        w = tilewright.IndexerWeights.pack(*inputs["w"], backend=backend)
        run = partial(tilewright.indexer_prolog, **inputs | {"w": w}, backend=backend)
        return lambda: (*run(), inputs["k_cache"], inputs["k_scale_cache"])

    return Workload(
        **_prolog_cost(case),
        inputs=inputs,
        ours=ours,
        plain=lambda inputs: partial(plain.prolog, inputs),
        expected=lambda inputs: reference.indexer_prolog(**inputs),
        tolerance=3e-3,
    )


def _dequantised_error(got: Outputs, expected: Outputs) -> float:
    def values(written: Outputs) -> list[Tensor]:
        q, head_weights, cache = written
        return [q.float() * head_weights[..., None], torch.mul(*pages.parts(cache))]

    return relative_error(values(got), values(expected))


def prolog_fp8_workload(engine: str, model: Case, tokens: int, device: torch.device) -> Workload:
    """With the table, the scales and the Hadamard product of that engine."""
    sizes = replace(model, tokens=tokens, page=64, blocks=1024, hadamard="real")
    case = fp8_format.Case(sizes)
    if engine == "vllm":
        sizes = replace(sizes, hadamard=None)
        case = fp8_format.Case(sizes, table_dtype=torch.bfloat16, power_of_two=True)

    def inputs() -> Inputs:
        made = fp8_format.make_inputs(case, device)
        made["k_cache"].zero_()
        if tokens > _MAX_DECODES:
            made["positions"] = torch.arange(tokens, device=device)
        return made | {"q_norm_scale": made["q_norm_scale"].T.contiguous().T}  # as quantisers do

    def ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
        w = tilewright.IndexerWeights.pack(*inputs["w"], backend=backend)
        run = partial(tilewright.indexer_prolog, **inputs | {"w": w}, backend=backend)
        return lambda: (*run()[::2], inputs["k_cache"])

    return Workload(
        **_prolog_cost(sizes),
        inputs=inputs,
        ours=ours,
        plain=lambda inputs: partial(plain.prolog_fp8, inputs),
        expected=fp8_format.indexer_prolog,
        error=_dequantised_error,
        tolerance=3e-2,  # another rounding to bf16 moves a few codes in a hundred, by 6% or more
    )


def _missed(got: Outputs, expected: Outputs) -> float:
    assert isinstance(got, Tensor) and isinstance(expected, Tensor)
    return 1 - checks.recall(got, expected)


def topk_workload(
    sequences: int,
    new: int,
    context: int,
    device: torch.device,
    heads: int = DEEPSEEK.heads,
    *,
    fp8: bool = False,
) -> Workload:
    search = replace(deepseek_search(sequences, new, context), heads=heads)
    if fp8:
        search = replace(search, fp8=True, page=64)
    n, d = search.heads, search.head_dim
    every = 1 + new // 256  # the oracle is slow; the queries that it skips count for nothing
    return Workload(
        bytes_moved=sequences
        * (context * (d + (4 if fp8 else 2)) + new * (n * d + 4 * search.top_k)),
        flops=2 * sequences * new * (context - (new - 1) / 2) * n * d,
        dtype=torch.float8_e4m3fn if fp8 else torch.int8,
        inputs=partial(make_search, search, device),
        ours=lambda tilewright, inputs, backend: partial(
            tilewright.indexer_topk, **inputs, backend=backend
        ),
        plain=lambda inputs: partial(plain.topk, search, inputs),
        expected=lambda inputs: reference.indexer_topk(**inputs, every=every),
        error=_missed,
        tolerance=2e-3 if fp8 else 1e-4,  # fp8 products are summed in fewer bits
    )


def _prolog(tokens: int, device: torch.device) -> Workload:
    return prolog_workload(replace(DEEPSEEK, tokens=tokens), device)


_PROLOG_TOKENS, _MAX_DECODES = (8, 16, 512, 4096, 8192), 256  # more tokens are a prefill
# Steps of an engine, as (sequences, new tokens each, context).
_SERVED = {
    "decode_1x1_128k": (1, 1, 131072),
    "decode_8x2_64k": (8, 2, 65536),
    "decode_32x1_32k": (32, 1, 32768),
    "decode_128x1_8k": (128, 1, 8192),
    "prefill_1x2048_16k": (1, 2048, 16384),
    "prefill_1x4096_64k": (1, 4096, 65536),
}

BENCHMARKS: Benchmarks = {
    **{f"prolog_t{tokens}": partial(_prolog, tokens) for tokens in _PROLOG_TOKENS},
    **{
        f"prolog_fp8_{engine}_t{tokens}": partial(prolog_fp8_workload, engine, DEEPSEEK, tokens)
        for engine in ("sglang", "vllm")
        for tokens in _PROLOG_TOKENS
    },
    "topk_decode_8x2_64k": partial(topk_workload, 8, 2, 65536),
    "topk_prefill_1x4096_64k": partial(topk_workload, 1, 4096, 65536),
    **{
        f"topk_fp8_{name}": partial(topk_workload, *shape, fp8=True)
        for name, shape in _SERVED.items()
    },
}
