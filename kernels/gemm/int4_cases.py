"""W4A16: its inputs, its oracle and error bound, and its benchmarks."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.gemm import bounds
from kernels.workload import Benchmarks, Step, Workload

PACKED = ("codes", "scales", "zeros", "group_index")  # the arguments of `Int4Weights.pack`


class Case(NamedTuple):
    m: int
    n: int
    k: int
    group: int | None = 128  # None for all of K
    has_zeros: bool = True
    is_reordered: bool = False
    dtype: torch.dtype = torch.bfloat16


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> dict[str, Any]:
    """`a` and the arguments of `pack`. The seed changes only `a`. Scales have either sign."""
    m, n, k, group = case[:4]
    groups, draws = k // group if group else 1, torch.Generator(device).manual_seed(0)
    nibbles = partial(torch.randint, 0, 16, dtype=torch.uint8, device=device, generator=draws)
    normal = partial(torch.randn, device=device, generator=draws)
    inputs = {
        "codes": nibbles((k, n)),
        "scales": (normal(groups, n) * max(k, 1) ** -0.5 / 4).to(case.dtype),
        "zeros": nibbles((groups, n)) if case.has_zeros else None,
        "group_index": None,
    }
    if case.is_reordered:
        inputs["group_index"] = torch.randperm(k, device=device, generator=draws) // (group or k)
    draws.manual_seed(seed + 1)
    return inputs | {"a": normal(m, k).to(case.dtype)}


def weight(inputs: dict[str, Any]) -> Tensor:
    """[K, N] in fp64."""
    codes, scales, zeros, index = (inputs[name] for name in PACKED)
    if index is None:
        index = torch.arange(len(codes), device=codes.device) * len(scales) // max(len(codes), 1)
    return (codes.double() - (8 if zeros is None else zeros[index])) * scales[index].double()


def exact_and_bound(inputs: dict[str, Any], dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """Those of the plain GEMM, on weights that are rounded once to the activations' dtype."""
    dense = inputs | {"b": weight(inputs).to(inputs["a"].dtype)}
    return bounds.exact(dense, dtype), bounds.error_bound(dense, dtype)


def workload(case: Case, device: torch.device) -> Workload:
    m, n, k = case[:3]

    def ours(tilewright: ModuleType, inputs: dict[str, Any], backend: str | None) -> Step:
        packed = tilewright.Int4Weights.pack(**{name: inputs[name] for name in PACKED})
        return partial(tilewright.gemm, inputs["a"], packed, backend=backend)

    def plain(inputs: dict[str, Any]) -> Step:
        return partial(torch.mm, inputs["a"], weight(inputs).T.to(case.dtype).contiguous().T)

    return Workload(
        bytes_moved=n * k / 2 + n * k / 128 * (2 + case.has_zeros / 2) + 2 * m * (k + n),
        bytes_held=4 * n * k + 2 * m * (k + n),
        flops=2 * m * n * k,
        inputs=partial(make_inputs, case, device),
        ours=ours,
        plain=plain,
        expected=lambda inputs: inputs["a"].double() @ weight(inputs),
        tolerance=6e-3,
    )


# Projections of Llama-3-8B.
BENCHMARKS: Benchmarks = {
    f"int4_{case.m}x{case.n}x{case.k}": partial(workload, case)
    for case in (
        Case(1, 6144, 4096, has_zeros=False),
        Case(1, 4096, 14336),
        Case(16, 28672, 4096, has_zeros=False),
        Case(32, 4096, 4096),
        Case(64, 8192, 28672, has_zeros=False),
        Case(128, 6144, 4096),
        Case(512, 4096, 14336, has_zeros=False),
        Case(2048, 28672, 4096),
    )
}
