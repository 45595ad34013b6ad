"""What Triton makes of the W4A16 kernel for a GPU. Compiling it needs none."""

import re

import pytest
import torch

from kernels.gemm.int4_cases import Case
from tests.gemm.int4_support import make_inputs, make_step


@pytest.mark.parametrize(
    "case", [Case(16, 64, 256), Case(200, 64, 256, 32, is_reordered=True)], ids=str
)
def test_it_uses_tensor_cores_with_no_pipelined_left_operand_in_registers(sm90, case):
    """ptxas before 13.3 may miscompile that."""
    inputs = make_inputs(case, torch.device("cpu"))
    make_step("triton", inputs)(**inputs)
    (kernel,) = sm90
    assert re.search(r"mma\S+f32\.bf16\.bf16", kernel.asm["ptx"])
    assert not re.search(r"warp_group_dot .* : tensor<", kernel.asm["ttgir"])
