"""Shapes, inputs and the oracle of `rms_norm`, shared by its tests and its benchmarks."""

from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.qknorm_rope import reference
from kernels.workload import Benchmarks, Step, Workload

Inputs = dict[str, Any]  # the op's keyword arguments


@dataclass(frozen=True)
class Case:
    tokens: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    has_residual: bool = True
    weight_offset: float = 0.0


def make_inputs(case: Case, device: torch.device, seed: int = 0) -> Inputs:
    """Rows differ in size by up to 2^12, so that eps decides the norm of some and not of others."""
    generator = torch.Generator(device).manual_seed(seed)
    normal = partial(torch.randn, generator=generator, device=device)
    sizes = 2.0 ** torch.randint(-10, 3, (case.tokens, 1), generator=generator, device=device)
    x, residual, out = (
        normal(case.tokens, case.width).mul_(sizes).to(case.dtype) for _ in range(3)
    )
    return {
        "x": x,
        "weight": normal(case.width).to(case.dtype),
        "eps": 1e-5,
        "residual": residual if case.has_residual else None,
        "weight_offset": case.weight_offset,
        "out": out,
    }


def total(inputs: Inputs) -> Tensor:
    """What is normalised, and what `residual` becomes."""
    x: Tensor = inputs["x"]
    return x if inputs["residual"] is None else (x.double() + inputs["residual"]).to(x.dtype)


def exact(inputs: Inputs) -> Tensor:
    """The result before its rounding."""
    options = (inputs[name] for name in ("weight", "eps", "weight_offset"))
    return reference.rms_norm(total(inputs), *options)


def _ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    return partial(tilewright.rms_norm, **inputs, backend=backend)


def _plain(inputs: Inputs) -> Step:
    x, weight, residual = inputs["x"], inputs["weight"], inputs["residual"]
    return lambda: torch.rms_norm(residual.add_(x), weight.shape, weight, inputs["eps"])


def workload(case: Case, device: torch.device) -> Workload:
    return Workload(
        bytes_moved=2 * case.width * (4 * case.tokens + 1),
        flops=5 * case.tokens * case.width,
        inputs=partial(make_inputs, case, device),
        ours=_ours,
        plain=_plain,
        expected=exact,
        tolerance=3e-3,
    )


BENCHMARKS: Benchmarks = {
    f"rms_norm_t{tokens}": partial(workload, Case(tokens, 4096)) for tokens in (32, 8192)
}
