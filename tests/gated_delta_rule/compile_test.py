"""What Triton makes of the gated delta rule's kernels for a GPU. Compiling them needs none."""

import re
from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gated_delta_rule.cases import PATHS, SHAPES, make_inputs, op_for
from tests import harness
from tests.harness import compilation

pytestmark = pytest.mark.usefixtures("sm90")

CASES = PATHS | SHAPES
HOPPER_SHARED_BYTES, MIN_SHARED_BYTES = 227 << 10, 99 << 10


def launch(case, **more):
    inputs = make_inputs(case, torch.device("cpu"))
    op_for(tilewright, inputs)(**inputs, **more, backend="triton")


@pytest.mark.parametrize("name", CASES)
def test_every_path_compiles_and_fits(sm90, name):
    launch(CASES[name])
    assert len(sm90) == (1 if CASES[name].decode else 2)
    for kernel in sm90:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= HOPPER_SHARED_BYTES


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.decode])
def test_no_pipelined_wgmma_takes_its_left_operand_from_registers(sm90, name):
    """ptxas before 13.3 is reported to miscompile those."""
    launch(CASES[name])
    for kernel in sm90:
        operands = re.findall(r"warp_group_dot %.*} : (\S+?)<", kernel.asm["ttgir"])
        assert operands
        assert kernel.metadata.num_stages == 1 or set(operands) == {"!ttg.memdesc"}


@pytest.mark.parametrize("name", ["k256_v100", "k200_v8_fp32"])
def test_no_wgmma_spans_more_than_128_keys(sm90, name):
    """Those fault on Hopper."""
    launch(CASES[name])
    for kernel in sm90:
        mmas = re.findall(r"warp_group_dot %.*", kernel.asm["ttgir"])
        assert mmas
        assert not any(re.search(r"[<x]256x", mma) for mma in mmas)


@pytest.mark.parametrize("name", ["engine", "decode", "decode_engine"])
def test_rows_and_decode_states_move_as_vectors(sm90, name):
    launch(PATHS[name])
    for kernel in sm90:
        assert re.search(r"ld\.global\.v4|cp\.async\.cg", kernel.asm["ptx"])
        assert "st.global.v4" in kernel.asm["ptx"]


def test_counts_and_options_share_the_variants_of_a_prefill():
    launch(PATHS["plain"])
    with harness.compiles_nothing():
        for tokens in (1, 2, 16, 17, 300):
            launch(replace(PATHS["plain"], lengths=(tokens,)))
        for name in ("dense", "engine", "grouped", "dense_pool"):
            launch(replace(PATHS[name], key_dim=99, value_dim=7, index_dtype=torch.int64))
        launch(PATHS["plain"], plan=tilewright.GatedDeltaPlan.build([0, 70, 70, 73], "cpu"))


def test_counts_and_options_share_the_variant_of_a_decode_step():
    case = replace(PATHS["decode"], v_first=True)
    launch(case)
    with harness.compiles_nothing():
        launch(replace(case, lengths=(8,) * 17, heads=2))
        launch(PATHS["decode_engine"])


@pytest.mark.parametrize("name", ["plain", "k256_v100"])
def test_a_prefill_fits_the_smallest_shared_memory_of_ampere(name, monkeypatch):
    monkeypatch.setattr(
        "tilewright.ops.gated_delta_rule.triton.launch._is_hopper", lambda device: False
    )
    with compilation.compile_only(86) as kernels:
        launch(replace(CASES[name], lengths=(67,)))
    assert all(kernel.metadata.shared <= MIN_SHARED_BYTES for kernel in kernels)
