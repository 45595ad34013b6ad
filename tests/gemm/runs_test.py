"""A block that adds up the runs of K itself has the bits of a cluster that splits K."""

import itertools

import pytest

from kernels.gemm.cases import BF16, E4M3, FP16, FP32, Case, fused, make_inputs
from tests import harness
from tests.gemm import support
from tilewright.ops.gemm.cuda.candidates import PERSISTENT_CLUSTERS, Tiling, persistent_widths
from tilewright.ops.gemm.cuda.kernels import PREBUILT

pytestmark = [pytest.mark.gpu, pytest.mark.backends("cuda")]

IN_RUNS = [kernel for kernel in PREBUILT if kernel.adds_runs]
each_kernel = pytest.mark.parametrize("kernel", IN_RUNS, ids=lambda kernel: kernel.name)


def case_of(kernel, m, n, steps, out=BF16):
    dtype = {"bf16": BF16, "f16": FP16, "e4m3": E4M3}[kernel.operands.a]
    if kernel.has_block_scales:
        return Case(m, n, 128 * steps, dtype, out=out, scales="block")
    return Case(m, n, kernel.tile[2] * steps - 16, dtype, out=out)


def splitting_twin(kernel):
    wanted = "swap_ab", kernel.operands, kernel.has_block_scales
    return next(k for k in PREBUILT if (k.schedule, k.operands, k.has_block_scales) == wanted)


@each_kernel
@pytest.mark.parametrize(("runs", "steps", "out"), [(2, 37, BF16), (3, 23, FP32), (8, 11, BF16)])
def test_every_tile_has_a_cluster_s_bits(kernel, runs, steps, out, choose, backend, device):
    inputs = make_inputs(case_of(kernel, 2712, 2056, steps, out), device)
    choose(splitting_twin(kernel), runs)
    expected = support.result(inputs, backend)
    support.assert_near_oracle(expected, inputs)
    clusters = itertools.cycle(PERSISTENT_CLUSTERS)
    sides = [False] if kernel.has_block_scales else [False, True]
    for rows, transposed in itertools.product((64, 128), sides):
        for columns in persistent_widths(kernel, rows):
            choose(kernel, runs, transposed, Tiling(rows, columns, *next(clusters)))
            harness.assert_same_bits(support.result(inputs, backend), expected)


@each_kernel
@pytest.mark.sanitizer
def test_ragged_edges(kernel, choose, backend, device):
    choose(kernel, 3, tiling=Tiling(128, 80, 2, 1))
    support.assert_case(fused(case_of(kernel, 408, 296, 7)), backend, device)
