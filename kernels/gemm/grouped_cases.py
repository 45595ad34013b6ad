"""Groups, types and inputs of the grouped GEMM, shared by its tests and its benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kernels.gemm import grouped_reference
from kernels.gemm.cases import BF16, E4M3, FP32, NAMES, Draw, Inputs, real_values
from kernels.workload import Benchmarks, Outputs, Step, Workload, relative_error

BLOCK = 128
TOP_K = 8  # of the benchmarks


@dataclass(frozen=True)
class Case:
    loads: Sequence[int]  # the rows of each group
    n: int = 136
    k: int = 256
    dtype: torch.dtype = BF16
    spare: int = 0  # rows past the last offset
    routed: bool = False  # with gather, scatter and weights

    def __str__(self) -> str:
        shape = f"{len(self.loads)}g_{sum(self.loads)}x{self.n}x{self.k}"
        return f"{shape}_{NAMES[self.dtype]}" + "_routed" * self.routed


def uneven_loads(tokens: int, experts: int, top_k: int) -> list[int]:
    """Popularity is log-normal, and the busiest expert gets about 4 times the mean."""
    generator = torch.Generator().manual_seed(0)
    popularity = (0.7 * torch.randn(experts, generator=generator)).exp()
    chosen = torch.multinomial(popularity.expand(tokens, -1), top_k, generator=generator)
    return chosen.flatten().bincount(minlength=experts).tolist()


def make_inputs(
    case: Case, device: torch.device, seed: int = 0, draw: Draw = real_values
) -> Inputs:
    """`out` is among them, full of noise. `b` is laid out as engines hold their experts."""
    generator = torch.Generator(device).manual_seed(seed)
    groups, rows = len(case.loads), sum(case.loads) + case.spare
    tokens = (rows + 1) // 2 if case.routed else rows
    inputs = {
        "a": draw((tokens, case.k), case.dtype, generator),
        "b": draw((groups, case.n, case.k), case.dtype, generator).mT,
        "offsets": torch.tensor([0, *accumulate(case.loads)], dtype=torch.int32, device=device),
        "out": draw((rows, case.n), BF16 if case.dtype == E4M3 else case.dtype, generator),
    }
    if case.dtype == E4M3:
        inputs["scale_a"] = draw((tokens, case.k // BLOCK), FP32, generator)
        blocks = groups, -(-case.n // BLOCK), case.k // BLOCK
        inputs["scale_b"] = draw(blocks, FP32, generator).mT
    if case.routed:
        order = torch.randperm(rows, generator=generator, device=device)
        inputs["gather"], inputs["scatter"] = order // 2, order.int()
        inputs["weights"] = draw((rows,), FP32, generator)
    return inputs


def _benchmark_inputs(case: Case, device: torch.device) -> Inputs:
    inputs = make_inputs(case, device)
    if case.dtype == E4M3:  # column-major, as `quantize_fp8` writes them
        inputs["scale_a"] = inputs["scale_a"].T.contiguous().T
    return inputs


def _plain(inputs: Inputs) -> Step:
    """One product for each group, whose rows the host knows. fp8 is widened beforehand."""
    a, b, out = inputs["a"], inputs["b"], inputs["out"]
    if a.dtype == E4M3:
        a = a.to(BF16) * inputs["scale_a"].to(BF16).repeat_interleave(BLOCK, 1)
        blocks = inputs["scale_b"].to(BF16).repeat_interleave(BLOCK, 1)
        b = b.to(BF16).mul_(blocks.repeat_interleave(BLOCK, 2))
    spans = [slice(*span) for span in pairwise(inputs["offsets"].tolist())]

    def step() -> Tensor:
        for rows, weight in zip(spans, b, strict=True):
            torch.mm(a[rows], weight, out=out[rows])
        return out

    return step


def _error(got: Outputs, expected: Outputs) -> float:
    """A rival that pads the groups returns a view of each."""
    return relative_error(got if isinstance(got, Tensor) else torch.cat(list(got)), expected)


def workload(
    tokens: int, experts: int, n: int, k: int, dtype: torch.dtype, device: torch.device
) -> Workload:
    loads = uneven_loads(tokens, experts, TOP_K)
    rows, active = sum(loads), sum(load > 0 for load in loads)
    return Workload(
        bytes_moved=(rows + active * n) * k * dtype.itemsize + 2 * rows * n,
        bytes_held=(rows + experts * n) * k * dtype.itemsize + 2 * rows * n,
        flops=2 * rows * n * k,
        inputs=partial(_benchmark_inputs, Case(loads, n, k, dtype), device),
        ours=lambda tilewright, inputs, backend: partial(
            tilewright.grouped_gemm, **inputs, backend=backend
        ),
        plain=_plain,
        expected=grouped_reference.exact,
        error=_error,
        tolerance=8e-3,
        dtype=dtype,
    )


# Qwen3-30B-A3B.
BENCHMARKS: Benchmarks = {
    f"grouped_{NAMES[dtype]}_{name}_t{tokens}": partial(workload, tokens, 128, n, k, dtype)
    for dtype in (BF16, E4M3)
    for name, n, k in [("up", 1536, 2048), ("down", 2048, 768)]
    for tokens in (1, 64, 4096)
}
