"""What Triton makes of the GEMM kernels for a GPU. Compiling them needs none."""

import re
from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gemm import cases
from kernels.gemm.cases import BF16, E4M3, E5M2, FP16, FP32, FP64, INT8, UINT8, Case, fused
from tests import harness
from tests.harness import compilation

pytestmark = pytest.mark.usefixtures("sm90")

SMALL, MEDIUM, LARGE = (16, 256, 256), (64, 256, 256), (2048, 2048, 256)


def launch(case):
    def undrawn(shape, dtype, generator):
        return torch.empty(shape, dtype=dtype)

    tilewright.gemm(**cases.make_inputs(case, torch.device("cpu"), draw=undrawn), backend="triton")


@pytest.mark.parametrize(
    ("case", "instruction"),
    [
        (Case(*SMALL), r"mma\.sync\S+f32\.bf16\.bf16"),
        (Case(*LARGE), r"wgmma\S+m64n128k16\.f32\.bf16\.bf16"),
        (Case(*MEDIUM, FP16, layouts="rrrr"), r"wgmma\S+f32\.f16\.f16"),
        (Case(*MEDIUM, E4M3, E5M2), r"wgmma\S+f32\.e4m3\.e5m2"),
        (Case(*MEDIUM, INT8), r"wgmma\S+s32\.s8\.s8"),
        (Case(*SMALL, UINT8, INT8, BF16), r"mma\.sync\S+f32\.f16\.f16"),
        (Case(*MEDIUM, BF16, E4M3), r"wgmma\S+f32\.bf16\.bf16"),
        (Case(*MEDIUM, FP32, allow_tf32=True), r"wgmma\S+f32\.tf32\.tf32"),
        (Case(*MEDIUM, FP64), r"mma\.sync\S+f64"),
    ],
    ids=str,
)
def test_aligned_products_use_tensor_cores_a_pipeline_and_vectors(sm90, case, instruction):
    launch(fused(case))
    (kernel,) = sm90
    ptx = kernel.asm["ptx"]
    assert re.search(instruction, ptx)
    assert "cp.async.cg" in ptx
    assert "st.global.v" in ptx and "st.global.b" not in ptx


@pytest.mark.parametrize("out", cases.BYTES, ids=cases.NAMES.get)
def test_8_bit_results_go_in_vectors(sm90, out):
    launch(fused(Case(*MEDIUM, out=out)))
    assert "st.global.v" in sm90[0].asm["ptx"]


def test_fp32_uses_no_tensor_core_unless_allowed(sm90):
    launch(Case(*MEDIUM, FP32))
    assert "mma" not in sm90[0].asm["ptx"].partition(".section")[0]


def test_fp8_accumulators_are_promoted_to_fp32_after_every_tile(sm90):
    launch(Case(*LARGE, E4M3))
    assert "maxNumImpreciseAcc = 128 " in sm90[0].asm["ttgir"]


GRID = [
    (a, b, size, layouts)
    for a, b in cases.PAIRS
    for size in (SMALL, MEDIUM, LARGE, (63, 255, 255))
    for layouts in ("rcrr", "rrrr", "cccc")
]
CONVERTED = [(INT8, BF16, LARGE, "rcrr"), (UINT8, UINT8, MEDIUM, "rcrr")]


@pytest.mark.parametrize(
    ("a", "b", "size", "layouts"), CONVERTED + harness.sample(GRID, 8), ids=str
)
def test_no_pipelined_wgmma_takes_its_left_operand_from_registers(sm90, a, b, size, layouts):
    """ptxas before 13.3 may miscompile that."""
    launch(Case(*size, a, b, layouts=layouts))
    (kernel,) = sm90
    assert kernel.asm["cubin"]
    from_registers = re.search(r"warp_group_dot .* : tensor<", kernel.asm["ttgir"])
    assert not from_registers or kernel.metadata.num_stages == 1


def test_a_split_is_two_launches_with_no_atomics(sm90):
    launch(fused(Case(16, 256, 4096)))
    assert [kernel.name for kernel in sm90] == ["multiply", "add_parts"]
    assert not any(re.search(r"\b(atom|red)\.", kernel.asm["ptx"]) for kernel in sm90)


def test_sizes_and_the_epilogues_options_share_one_variant():
    case = Case(*SMALL)
    launch(case)
    with harness.compiles_nothing():
        launch(replace(case, m=1, n=8, k=8, batch=3))
        launch(replace(case, alpha=2, scales="single"))
        for activation in (None, "relu", "gelu", "silu"):
            launch(fused(case, activation))


@pytest.mark.parametrize("layouts", ["rcrr", "cccc"])
def test_nothing_compiles_after_warmup(layouts):
    harness.assert_warms_up(lambda tokens: launch(Case(tokens, 256, 1024, layouts=layouts)), 150)


def test_batch_invariant_mode_runs_one_kernel_at_every_m(sm90):
    with harness.batch_invariant():
        for m in (1, 16, 100, 4096):
            launch(Case(m, 1024, 2048))
    assert len(sm90) == 4 and len({kernel.hash for kernel in sm90}) == 1


def test_the_largest_tile_fits_the_shared_memory_of_sm86():
    with compilation.compile_only(86) as kernels:
        launch(Case(*LARGE))
    assert ".target sm_86" in kernels[0].asm["ptx"]
    assert kernels[0].metadata.shared <= 99 * 1024
