"""The GEMM in cuBLAS, DeepGEMM and vLLM's CUTLASS kernels. Each step allocates its result."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.gemm.cases import Inputs, library_product
from kernels.workload import Step
from tools.bench.rivals.common import deep_gemm, for_tma, vllm_ops


def cublas(sets: Sequence[Inputs]) -> list[Step]:
    return [library_product(inputs) for inputs in sets]


def cublas_in_blocks(sets: Sequence[Inputs]) -> list[Step]:
    """It takes rows in fours, and misreads b's scales unless they come in fours along K too."""
    if len(sets[0]["scale_b"]) % 4:
        raise ValueError("it needs a K that is a multiple of 512")

    def step_on(inputs: Inputs) -> Step:
        a, rows = inputs["a"], len(inputs["a"])
        pad = partial(F.pad, pad=(0, 0, 0, -rows % 4))
        operands = pad(a.view(torch.uint8)).view(a.dtype), inputs["b"]
        scales = for_tma(pad(inputs["scale_a"])), inputs["scale_b"]
        return lambda: torch._scaled_mm(*operands, *scales, out_dtype=inputs["out_dtype"])[:rows]

    return [step_on(inputs) for inputs in sets]


def deepgemm(sets: Sequence[Inputs]) -> list[Step]:
    gemm = deep_gemm().bf16_gemm_nt
    return [_into_new(partial(gemm, one["a"], one["b"].T), one) for one in sets]


def deepgemm_in_blocks(sets: Sequence[Inputs]) -> list[Step]:
    gemm = deep_gemm().fp8_gemm_nt

    def step_on(inputs: Inputs) -> Step:
        a, weight = (inputs["a"], for_tma(inputs["scale_a"])), (inputs["b"].T, inputs["scale_b"].T)
        return _into_new(partial(gemm, a, weight), inputs)

    return [step_on(inputs) for inputs in sets]


def vllm(sets: Sequence[Inputs]) -> list[Step]:
    """With scales for rows and columns, or for blocks."""
    scaled_mm = vllm_ops().cutlass_scaled_mm

    def write(inputs: Inputs, out: Tensor) -> None:
        scaled_mm(out, *(inputs[name] for name in ("a", "b", "scale_a", "scale_b", "bias")))

    return [_into_new(partial(write, inputs), inputs) for inputs in sets]


def _into_new(write: Callable[[Tensor], object], inputs: Inputs) -> Step:
    a, b = inputs["a"], inputs["b"]

    def step() -> Tensor:
        out = a.new_empty((len(a), b.shape[1]), dtype=inputs["out_dtype"])
        write(out)
        return out

    return step
