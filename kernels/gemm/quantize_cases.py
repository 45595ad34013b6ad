"""Shapes and inputs of `quantize_fp8`, shared by its tests and its benchmarks."""

from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernels.gemm import quantize_reference as reference
from kernels.workload import Benchmarks, Step, Workload

Inputs = dict[str, Any]


class Case(NamedTuple):
    m: int
    k: int
    group_size: int | None = 128
    dtype: torch.dtype = torch.bfloat16
    power_of_two: bool = False


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """Magnitudes vary enough for codes of every size. `codes` and `scales` are full of NaN."""
    generator = torch.Generator(device).manual_seed(seed)
    signed, exponents = torch.randn(2, case.m, case.k, generator=generator, device=device)
    groups = case.k // case.group_size if case.group_size else 1
    return {
        "x": (signed * (2 * exponents).exp2()).to(case.dtype),
        "group_size": case.group_size,
        "power_of_two": case.power_of_two,
        "codes": torch.full_like(signed, torch.nan).to(torch.float8_e4m3fn),
        "scales": signed.new_full((groups, case.m), torch.nan).T,
    }


def _ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    return partial(tilewright.quantize_fp8, **inputs, backend=backend)


def _plain(inputs: Inputs) -> Step:
    def step() -> tuple[Tensor, Tensor]:
        groups = inputs["x"].float().unflatten(1, (inputs["scales"].shape[1], -1))
        scales = groups.abs().amax(2) / 448
        return (groups / scales[..., None]).flatten(1).to(torch.float8_e4m3fn), scales

    return step


def workload(case: Case, device: torch.device) -> Workload:
    return Workload(
        bytes_moved=3 * case.m * case.k,
        flops=0,
        inputs=partial(make_inputs, case, device),
        ours=_ours,
        plain=_plain,
        expected=lambda inputs: reference.quantize_fp8(inputs["x"], case.group_size),
        tolerance=1e-2,  # plain PyTorch's scales may differ in their last bit, and so break ties
    )


NAMED = {
    "quantize_16x7168": Case(16, 7168),
    "quantize_4096x7168": Case(4096, 7168),
    "quantize_tokens_4096x7168": Case(4096, 7168, None),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in NAMED.items()}
