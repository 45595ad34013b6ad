"""The Triton kernels of LoRA on experts compile for Hopper, with no GPU at hand."""

import pytest
import torch

from kernels.lora.moe_cases import Case
from tests.harness.compilation import registers_and_spills
from tests.lora import moe_support as moe
from tests.lora.compile_test import CPU, MAX_SHARED_BYTES


@pytest.mark.parametrize(
    ("rank", "width", "dtype"),
    [
        (16, 64, torch.bfloat16),
        (64, 64, torch.float16),
        (512, 64, torch.float16),
        (32, 63, torch.bfloat16),
    ],
    ids=str,
)
def test_one_variant_serves_every_batch_and_option(rank, width, dtype, sm90, tmp_path):
    for tokens, make in ((1, moe.make_inputs), (300, moe.mixed_inputs)):
        inputs = make(Case(tokens, 2, 2, 2, rank, width, (width,), dtype), CPU)
        moe.make_step("triton", inputs, sorter="triton")(**inputs)

    names = ["find_groups", "sort_tokens", "settle", "apply_slice"]
    assert [kernel.name for kernel in sm90] == names * 2
    assert len({kernel.hash for kernel in sm90}) == len(names)
    kernel = sm90[-1]
    assert kernel.metadata.shared <= MAX_SHARED_BYTES
    assert registers_and_spills(kernel, tmp_path)[1] == 0
    assert width % 8 or "ld.global.b16" not in kernel.asm["ptx"]
