"""The Triton kernel of the grouped GEMM compiles for Hopper, with no GPU at hand."""

import pytest
import torch

import tilewright
from kernels.gemm.cases import BF16, E4M3
from kernels.gemm.grouped_cases import Case, make_inputs
from tests.harness.compilation import registers_and_spills


@pytest.mark.parametrize(("dtype", "routed"), [(BF16, False), (E4M3, True)], ids=str)
def test_one_pipelined_variant_serves_every_batch(dtype, routed, sm90, tmp_path):
    for loads in [1], [300, 0, 16]:
        inputs = make_inputs(Case(loads, dtype=dtype, routed=routed), torch.device("cpu"))
        tilewright.grouped_gemm(**inputs, backend="triton")
    assert len(sm90) == 2 and sm90[0].hash == sm90[1].hash
    ptx = sm90[0].asm["ptx"]
    assert "wgmma" in ptx and "cp.async.cg" in ptx and "st.global.v4" in ptx
    assert registers_and_spills(sm90[0], tmp_path)[1] == 0
