"""Shapes, types and inputs of GEMM, shared by its tests and its benchmarks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from kernels.gemm import bounds
from kernels.workload import Benchmarks, Step, Workload

# The keyword arguments of `gemm`.
Inputs = dict[str, Any]

FP64, FP32, BF16, FP16 = torch.float64, torch.float32, torch.bfloat16, torch.float16
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
INT8, UINT8, INT32 = torch.int8, torch.uint8, torch.int32
BYTES = (E4M3, E5M2, INT8, UINT8)

NAMES = {
    FP64: "fp64",
    FP32: "fp32",
    BF16: "bf16",
    FP16: "fp16",
    E4M3: "e4m3",
    E5M2: "e5m2",
    INT8: "int8",
    UINT8: "uint8",
    INT32: "int32",
}

# Every pair of operand types, and the type of its product unless another is asked for.
PAIRS = {
    **{(dtype, dtype): dtype for dtype in (FP64, FP32, BF16, FP16)},
    **{(a, b): BF16 for a in (E4M3, E5M2) for b in (E4M3, E5M2)},
    **{(a, b): INT32 for a in (INT8, UINT8) for b in (INT8, UINT8)},
    **{(a, b): a for a in (BF16, FP16) for b in (E4M3, E5M2, INT8, UINT8)},
    **{(a, b): b for b in (BF16, FP16) for a in (E4M3, E5M2, INT8, UINT8)},
}


@dataclass(frozen=True)
class Case:
    m: int = 24
    n: int = 80
    k: int = 144
    a: torch.dtype = BF16
    b: torch.dtype | None = None  # None: as a
    out: torch.dtype | None = None  # None: the pair's default
    layouts: str = "rcrr"  # a, b, c and out, each row-major or column-major
    batch: int | None = None  # None: plain matrices
    alpha: float = 1.0
    beta: float = 0.0  # 0: no c
    scales: str | None = None  # "single", "vector" or "block"
    bias: bool = False
    activation: str | None = None
    allow_tf32: bool = False

    @property
    def types(self) -> tuple[torch.dtype, torch.dtype, torch.dtype]:
        """Of a, b and the output."""
        b = self.b or self.a
        return self.a, b, self.out or PAIRS[self.a, b]

    def __str__(self) -> str:
        batch = "" if self.batch is None else f"{self.batch}x"
        types = "_".join(NAMES[dtype] for dtype in self.types) + "_tf32" * self.allow_tf32
        types += "_blocks" * (self.scales == "block")
        return f"{batch}{self.m}x{self.n}x{self.k}_{types}_{self.layouts}"


Draw = Callable[[tuple[int, ...], torch.dtype, torch.Generator], Tensor]


def real_values(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Normal floats that use all their bits, or integers over the whole range of a byte."""
    options: dict[str, Any] = {"generator": generator, "device": generator.device}
    if dtype.is_floating_point:
        return torch.randn(shape, dtype=FP64 if dtype == FP64 else FP32, **options).to(dtype)
    low = 0 if dtype == UINT8 else -128
    return torch.randint(low, low + 256, shape, dtype=dtype, **options)


def small_integers(
    shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    """So small that every order of summation is exact."""
    high = {1: 1, 2: 4}.get(dtype.itemsize, 8)
    low, high = (0, 2) if dtype == UINT8 else (-high, high)
    values = torch.randint(low, high + 1, shape, generator=generator, device=generator.device)
    return values.to(dtype)


def make_inputs(
    case: Case, device: torch.device, seed: int = 0, draw: Draw = real_values
) -> Inputs:
    """`out` is among them, full of NaN, or of -1 if it holds integers."""
    generator = torch.Generator(device).manual_seed(seed)
    batch = () if case.batch is None else (case.batch,)
    a, b, out = case.types

    def matrix(which: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        if case.layouts[which] == "r":
            return draw((*batch, rows, columns), dtype, generator)
        return draw((*batch, columns, rows), dtype, generator).mT

    def scale(vector: tuple[int, int], blocks: tuple[int, int]) -> Tensor | None:
        if case.scales == "block":  # both column-major, as `quantize_fp8` and checkpoints have them
            return draw(blocks[::-1], FP32, generator).T / 4
        if case.scales is None:
            return None
        return draw(vector if case.scales == "vector" else (), FP32, generator) / 4

    return {
        "a": matrix(0, case.m, case.k, a),
        "b": matrix(1, case.k, case.n, b),
        "c": matrix(2, case.m, case.n, out) if case.beta else None,
        "out": matrix(3, case.m, case.n, out).fill_(torch.nan if out.is_floating_point else -1),
        "alpha": case.alpha,
        "beta": case.beta,
        "scale_a": scale((case.m, 1), (case.m, case.k // 128)),
        "scale_b": scale((1, case.n), (case.k // 128, -(-case.n // 128))),
        "bias": draw((case.n,), FP32 if out in BYTES else out, generator) if case.bias else None,
        "activation": case.activation,
        "allow_tf32": case.allow_tf32,
    }


def fused(case: Case, activation: str | None = "silu") -> Case:
    """With every part of the epilogue that its output allows."""
    if case.types[2] == INT32:
        return replace(case, alpha=-3, beta=5, bias=True)
    scales = "block" if case.scales == "block" else "vector"
    return replace(case, alpha=0.7, beta=-1.3, scales=scales, bias=True, activation=activation)


def some_rows(inputs: Inputs, rows: slice) -> Inputs:
    """The same call on views of these rows alone."""
    by_row = [name for name in ("a", "c", "out", "scale_a") if inputs.get(name) is not None]
    return inputs | {name: inputs[name][..., rows, :] for name in by_row if inputs[name].dim()}


def _benchmark_inputs(case: Case, device: torch.device) -> Inputs:
    """With no `out`: the step allocates it, as PyTorch's does."""
    inputs = make_inputs(case, device)
    return inputs | {"out": None, "out_dtype": case.types[2]}


def _ours(tilewright: ModuleType, inputs: Inputs, backend: str | None) -> Step:
    return partial(tilewright.gemm, **inputs, backend=backend)


def library_product(inputs: Inputs) -> Callable[[], Tensor]:
    """The one call of torch's that serves each type of operand. On a GPU, that is cuBLAS."""
    a, b = inputs["a"], inputs["b"]
    if a.dtype == E4M3:
        one = torch.ones((), device=a.device)
        return partial(torch._scaled_mm, a, b, one, one, out_dtype=inputs["out_dtype"])
    return partial(torch._int_mm, a, b) if a.dtype == INT8 else lambda: a @ b.to(a.dtype)


def _plain_with_block_scales(inputs: Inputs) -> Step:
    """Widens and scales both operands, which works on any device."""
    a, b, scale_a, scale_b = (inputs[name] for name in ("a", "b", "scale_a", "scale_b"))

    def step() -> Tensor:
        of_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
        product = (a.float() * scale_a.repeat_interleave(128, 1)) @ (b.float() * of_b)
        return product.to(inputs["out_dtype"])

    return step


def _plain(inputs: Inputs) -> Step:
    """The library's product, and then each part of the epilogue as an op of its own."""
    product, dtype = library_product(inputs), inputs["out_dtype"]

    def step() -> Tensor:
        d = product()
        if inputs["scale_a"] is not None:
            d = d * inputs["scale_a"] * inputs["scale_b"]
        if inputs["bias"] is not None:
            d = d + inputs["bias"]
        if inputs["activation"]:
            d = getattr(torch.nn.functional, inputs["activation"])(d)
        return d.to(dtype)

    return step


def workload(case: Case, device: torch.device) -> Workload:
    a, b, out = case.types
    batch = case.batch or 1
    moved = case.k * (case.m * a.itemsize + case.n * b.itemsize) + case.m * case.n * out.itemsize
    return Workload(
        bytes_moved=batch * moved,
        flops=2 * batch * case.m * case.n * case.k,
        inputs=partial(_benchmark_inputs, case, device),
        ours=_ours,
        plain=_plain_with_block_scales if case.scales == "block" else _plain,
        expected=partial(bounds.exact, dtype=out),
        tolerance=0.0 if out == INT32 else 3e-3,
        dtype=a,
    )


_LAYER: dict[str, Any] = {"scales": "vector", "bias": True, "activation": "silu"}

# M x N x K, with a row-major and b column-major, as a linear layer stores its weight.
NAMED = {
    "bf16_4096x4096x4096": Case(4096, 4096, 4096),
    "bf16_8192x8192x8192": Case(8192, 8192, 8192),
    "bf16_2048x28672x4096": Case(2048, 28672, 4096),
    "bf16_512x4096x14336": Case(512, 4096, 14336),
    "bf16_128x6144x4096": Case(128, 6144, 4096),
    "bf16_16x4096x14336": Case(16, 4096, 14336),
    "bf16_16x4096x4096": Case(16, 4096, 4096),
    "bf16_1x4096x4096": Case(1, 4096, 4096),
    "fp8_4096x4096x4096": Case(4096, 4096, 4096, E4M3),
    "fp8_32x4096x14336": Case(32, 4096, 14336, E4M3),
    "int8_4096x4096x4096": Case(4096, 4096, 4096, INT8),
    "int8_32x8192x1536": Case(32, 8192, 1536, INT8),
    "scaled_fp8_4096x4096x4096": Case(4096, 4096, 4096, E4M3, scales="vector"),
    "scaled_fp8_32x4096x14336": Case(32, 4096, 14336, E4M3, scales="vector"),
    "scaled_int8_4096x4096x4096": Case(4096, 4096, 4096, INT8, out=BF16, scales="vector"),
    "scaled_int8_32x4096x14336": Case(32, 4096, 14336, INT8, out=BF16, scales="vector"),
    "block_fp8_1x6144x4096": Case(1, 6144, 4096, E4M3, scales="block"),
    "block_fp8_16x4096x12288": Case(16, 4096, 12288, E4M3, scales="block"),
    "block_fp8_32x24576x1536": Case(32, 24576, 1536, E4M3, scales="block"),
    "block_fp8_64x2112x7168": Case(64, 2112, 7168, E4M3, scales="block"),
    "block_fp8_128x7168x16384": Case(128, 7168, 16384, E4M3, scales="block"),
    "block_fp8_512x24576x4096": Case(512, 24576, 4096, E4M3, scales="block"),
    "block_fp8_4096x7168x2048": Case(4096, 7168, 2048, E4M3, scales="block"),
    "block_fp8_4096x7168x16384": Case(4096, 7168, 16384, E4M3, scales="block"),
    "fused_bf16_4096x4096x4096": Case(4096, 4096, 4096, **_LAYER),
    "fused_int8_32x8192x1536": Case(32, 8192, 1536, INT8, out=BF16, **_LAYER),
    "mixed_bf16_int8_16x4096x4096": Case(16, 4096, 4096, BF16, INT8),
    "batched_bf16_32x512x512x128": Case(512, 512, 128, batch=32),
}
BENCHMARKS: Benchmarks = {name: partial(workload, case) for name, case in NAMED.items()}
