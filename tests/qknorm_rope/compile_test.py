"""What Triton makes of the QK-norm + RoPE kernel for a GPU. Compiling it needs none."""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.qknorm_rope.cases import PATHS, make_inputs, op_for
from tests import harness
from tests.harness import compilation

pytestmark = pytest.mark.usefixtures("sm90")


def launch(case):
    inputs = make_inputs(case, torch.device("cpu"))
    op_for(tilewright, inputs)(**inputs, backend="triton")


@pytest.mark.parametrize("path", PATHS)
def test_every_path_compiles_with_one_sum_for_each_norm(sm90, path):
    """A third sum, made again in another order for the cache, could differ from k by a bit."""
    launch(PATHS[path])
    (kernel,) = sm90
    assert kernel.asm["cubin"]
    assert kernel.asm["ttgir"].count('"tt.reduce"') == 2 - len(PATHS[path].absent)


@pytest.mark.parametrize("path", ["qwen3", "flux", "d80_rope32", "store_bf16", "store_fp8"])
def test_slices_of_a_fused_qkv_move_as_vectors(sm90, path):
    launch(PATHS[path])
    ptx = sm90[0].asm["ptx"]
    assert "ld.global.v4" in ptx and "st.global.v4" in ptx
    assert "st.global.b" not in ptx


def test_counts_and_options_share_one_variant():
    case = PATHS["store_bf16"]
    launch(case)
    with harness.compiles_nothing():
        for tokens in (1, 2, 16, 17, 300):
            launch(replace(case, tokens=tokens))
        launch(replace(case, q_heads=1, k_heads=16, head_dim=96, rope_dim=32, block_size=1))
        launch(replace(case, eps=1, round_norm=True, mrope_section=(16, 24, 24)))


def test_an_fp8_cache_needs_no_fp8_hardware():
    with compilation.compile_only(80) as kernels:
        launch(PATHS["store_fp8"])
    assert ".target sm_80" in kernels[0].asm["ptx"]
