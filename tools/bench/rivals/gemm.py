"""cuBLAS, through the one call of torch's that serves each type of operand."""

from collections.abc import Sequence
from functools import partial

import torch

from kernels.gemm.cases import E4M3, INT8, Inputs
from kernels.workload import Step


def cublas(sets: Sequence[Inputs]) -> list[Step]:
    def step_on(inputs: Inputs) -> Step:
        a, b = inputs["a"], inputs["b"]
        if a.dtype == E4M3:
            one = torch.ones((), device=a.device)
            return partial(torch._scaled_mm, a, b, one, one, out_dtype=inputs["out_dtype"])
        return partial(torch._int_mm if a.dtype == INT8 else torch.matmul, a, b)

    return [step_on(inputs) for inputs in sets]
