"""GEMM's sweep: each projection of each model in bf16, and every third of them in fp8."""

from functools import partial

from kernels import models
from kernels.gemm.cases import BF16, E4M3, Case, workload
from kernels.workload import Benchmarks, point

_ROWS = (1, 7, 16, 33, 64, 100, 128, 200, 257, 512, 777, 1025, 2048, 4097, 32768)
_MAX_PRODUCTS = 1.2e12

_WEIGHTS = [
    (f"{model_name}_{name}", sum(projection.widths), projection.k)
    for model_name, model in models.SWEPT.items()
    for name, projection in model.projections.items()
]

SWEEP: Benchmarks = {
    point(f"{kind}_{name}", m): partial(workload, Case(m, n, k, dtype))
    for kind, dtype, weights in (("bf16", BF16, _WEIGHTS), ("fp8", E4M3, _WEIGHTS[::3]))
    for name, n, k in weights
    for m in _ROWS
    if m * n * k <= _MAX_PRODUCTS
}
