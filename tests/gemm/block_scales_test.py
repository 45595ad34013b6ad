"""`gemm` with block scales."""

# ruff: noqa: RUF012
import itertools
from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gemm import bounds
from kernels.gemm.cases import (
    BF16,
    E4M3,
    E5M2,
    FP32,
    Case,
    fused,
    make_inputs,
    small_integers,
    some_rows,
)
from tests import harness
from tests.gemm import support
from tests.gemm.support import on_gpu, result
from tests.harness.contract import LONG, Contract
from tilewright import GemmConfig
from tilewright.ops.gemm.cuda import candidates
from tilewright.ops.gemm.cuda.candidates import PERSISTENT_ROWS, Tiling, persistent_widths
from tilewright.ops.gemm.cuda.kernels import PREBUILT

*SWAP_AB, PERSISTENT, _, _ = [kernel for kernel in PREBUILT if kernel.has_block_scales]
on_cuda = pytest.mark.backends("cuda")


def blocks(m, n, k, **fields):
    return Case(m, n, k, **{"a": E4M3, "scales": "block"} | fields)


def assert_exact(case, backend, device, **changes):
    """Small integers and quarters leave only the result's own rounding."""
    __tracebackhide__ = True
    inputs = make_inputs(case, device, draw=small_integers) | changes
    expected = bounds.rounded(inputs, case.types[2])
    harness.assert_within(tilewright.gemm(**inputs, backend=backend), expected, 0.0)


class TestBlockScales(Contract):
    op = "gemm"
    written, column_major, aligned_on_cuda = ("out",), ("b",), ("a", "b")
    sample, long_sample = fused(blocks(5, 136, 256)), blocks(LONG, 1024, 2048)
    on_gpu = {"decode": blocks(16, 1024, 4096), "prefill": blocks(600, 1024, 1024)}
    as_views = {"large": blocks(600, 1040, 384)} if harness.ON_GPU else {}
    lone_views = ("scale_a", "scale_b")
    lone_layouts = ("offset", "odd_rows", "transposed")
    far_axes = tuple(itertools.product(lone_views, range(2)))
    make_inputs, some_tokens = staticmethod(make_inputs), staticmethod(some_rows)

    def check(self, backend, inputs):
        support.assert_right(inputs, backend)

    @pytest.mark.parametrize("size", ["m", "n", "k"])
    def test_any_size_may_be_zero(self, size, backend, device):
        support.assert_case(replace(self.sample, **{size: 0}), backend, device)


@pytest.mark.parametrize(
    "case",
    [
        blocks(1, 300, 128),
        blocks(3, 72, 384, out=FP32),
        blocks(70, 130, 256),
        blocks(2, 129, 1024, batch=2),
        on_gpu(blocks(64, 2112, 7168)),
        on_gpu(blocks(1000, 24, 2048)),
        on_gpu(blocks(2050, 7168, 1024)),
    ],
    ids=str,
)
def test_each_scale_meets_its_own_block(case, backend, device):
    assert_exact(case, backend, device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("rows", [19, 23, on_gpu(1303)])
def test_columns_of_scales_that_start_on_16_bytes_and_end_anywhere(rows, backend, device):
    inputs = make_inputs(blocks(rows + 1, 136, 384), device, draw=small_integers)
    assert_exact(blocks(rows, 136, 384), backend, device, scale_a=inputs["scale_a"][:rows])


@pytest.mark.parametrize("mode", ["serial", "parallel", "stream_k"])
def test_a_split_starts_at_its_own_scales(mode, backend, device):
    case = blocks(300, 520, 2432) if harness.ON_GPU else blocks(3, 136, 640)
    assert_exact(case, backend, device, config=GemmConfig(split_k=3, split_k_mode=mode))


@pytest.mark.parametrize("fields", [{"b": E5M2}, {"layouts": "rrrr"}], ids=str)
@pytest.mark.backends("triton", "torch")
def test_operands_that_cuda_does_not_take(fields, backend, device):
    assert_exact(blocks(5, 144, 256, **fields), backend, device)


def test_one_step_with_a_scale_for_each_column_keeps_its_meaning(backend, device):
    assert_exact(Case(3, 200, 128, E4M3, scales="vector"), backend, device)


@harness.kernels_only
def test_batch_invariance(backend, device):
    case = blocks(2100, 1040, 2048) if harness.ON_GPU else blocks(70, 136, 256)
    inputs = make_inputs(replace(case, out=FP32), device)
    counts = (1, 17, 64, 100, 129, 700) if harness.ON_GPU else (6,)
    spans = [slice(64, 64 + count) for count in counts]
    with harness.batch_invariant():
        whole = result(inputs, backend)
        parts = [result(some_rows(inputs, span), backend) for span in spans]
    support.assert_near_oracle(whole, inputs)
    harness.assert_same_bits(parts, [whole[span] for span in spans])


@pytest.mark.parametrize(
    ("case", "changes", "error", "message"),
    [
        (
            blocks(4, 256, 256),
            {"scale_b": None},
            ValueError,
            r"scale_b must be .*\[2, 2\].* a pair",
        ),
        (
            blocks(4, 256, 256),
            {"scale_a": (4, 1)},
            ValueError,
            r"scale_a .* \[4, 2\], got \[4, 1\]",
        ),
        (
            blocks(4, 300, 256),
            {"scale_b": (3, 2)},
            ValueError,
            r"scale_b .* \[2, 3\], got \[3, 2\]",
        ),
        (blocks(4, 256, 256), {"scale_b": (1, 256)}, ValueError, r"scale_b .* \[2, 2\], got"),
        (blocks(4, 256, 320), {"scale_a": (4, 3)}, ValueError, "K must be a multiple of 128"),
        (blocks(4, 256, 320), {}, ValueError, "K must be a multiple of 128"),
        (blocks(4, 256, 256, a=BF16, b=E4M3), {}, TypeError, "a must be fp8"),
    ],
)
def test_bad_scales_are_refused(case, changes, error, message, device):
    inputs = make_inputs(case, device)
    inputs |= {name: shape and torch.ones(shape, device=device) for name, shape in changes.items()}
    harness.assert_refused(support.make_step(None), inputs, error, f"^gemm: {message}")


@pytest.mark.parametrize("rows", [1, 100, 5000])
def test_only_kernels_for_block_scales_are_offered(rows):
    choices = list(candidates.candidates(support.cuda_problem(blocks(rows, 512, 1024)), 132))
    assert choices and all(c.kernel.has_block_scales for c in choices)
    assert not any(c.problem.is_transposed for c in choices)


@pytest.mark.gpu
@on_cuda
class TestCudaKernels:
    @pytest.mark.parametrize("shape", [(2712, 2056, 1152), (649, 776, 4224)], ids=str)
    def test_every_persistent_tile(self, shape, choose, backend, device):
        inputs = make_inputs(blocks(*shape), device, draw=small_integers)
        expected, clusters = bounds.rounded(inputs, BF16), candidates.PERSISTENT_CLUSTERS
        tiles = [(r, w) for r in PERSISTENT_ROWS for w in persistent_widths(PERSISTENT, r)]
        for tile, cluster in itertools.product(tiles, clusters):
            choose(PERSISTENT, tiling=Tiling(*tile, *cluster))
            assert result(inputs, backend).equal(expected.to(BF16)), (tile, cluster)

    @pytest.mark.parametrize("kernel", SWAP_AB, ids=lambda kernel: kernel.name)
    def test_swap_ab_kernels_in_every_split(self, kernel, choose, backend, device):
        for splits, rows in itertools.product((1, 2, 3, 5, 8), (1, 37, 260, 267)):
            choose(kernel, splits)
            assert_exact(blocks(rows, 460, 3456, batch=2), backend, device)

    def test_unsplit_kernels_agree_by_bits(self, choose, backend, device):
        inputs = make_inputs(fused(blocks(200, 520, 1152, out=FP32)), device)
        tilings = [Tiling(64, 48, 1, 1), Tiling(128, 176, 2, 1), Tiling(256, 112, 1, 2)]
        results = []
        for kernel, tiling in [*((k, None) for k in SWAP_AB), *((PERSISTENT, t) for t in tilings)]:
            choose(kernel, tiling=tiling)
            results.append(result(inputs, backend))
        support.assert_near_oracle(results[0], inputs)
        harness.assert_same_bits(results[1:], results[:1] * 8)

    @pytest.mark.sanitizer
    @pytest.mark.parametrize(
        "tiling", [None, Tiling(64, 48, 1, 1), Tiling(256, 112, 2, 2)], ids=str
    )
    def test_ragged_edges(self, tiling, choose, backend, device):
        choose(PERSISTENT if tiling else SWAP_AB[1], splits=2, tiling=tiling)
        assert_exact(blocks(267, 264, 2304), backend, device)

    def test_a_width_with_no_loop_and_a_pinned_kernel_are_refused(self, choose, backend, device):
        inputs = make_inputs(blocks(8, 256, 256), device)
        with pytest.raises(ValueError, match="config may only set a split"):
            result(inputs | {"config": GemmConfig(schedule="cooperative")}, backend)
        choose(PERSISTENT, tiling=Tiling(64, 72, 1, 1))
        with pytest.raises(ValueError, match="no loop for this tile"):
            result(inputs, backend)
