"""The Triton kernels of a layer of experts compile for Hopper, with no GPU at hand."""

import pytest
import torch

import tilewright
from kernels.gemm.experts_cases import Case, make_inputs
from tests.harness.compilation import registers_and_spills


@pytest.mark.parametrize("case", [Case(3), Case(99, fp8=True, ranks=2, activation="gelu")], ids=str)
def test_rows_are_loaded_in_vectors_and_nothing_spills(case, sm90, tmp_path):
    tilewright.moe_experts(**make_inputs(case, torch.device("cpu")), backend="triton")
    sort, *others = sm90
    assert len(others) == 4 + case.fp8 and sort.name == "place_pairs"
    assert all("ld.global.v4" in k.asm["ptx"] or "cp.async.cg" in k.asm["ptx"] for k in others)
    assert not any(registers_and_spills(kernel, tmp_path)[1] for kernel in sm90)
