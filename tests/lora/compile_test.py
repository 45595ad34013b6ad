"""Every variant of LoRA's Triton kernels compiles for Hopper, with no GPU at hand."""

import re

import pytest
import torch

import tilewright
from kernels.lora.cases import HALF_DTYPES, Case
from tests.lora import support as lora

CPU = torch.device("cpu")
MAX_SHARED_BYTES = 99 << 10  # the least that a block may have on any GPU from sm_80 on


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=["fp16", "bf16"])
@pytest.mark.parametrize("rank", [16, 32, 64])
@pytest.mark.parametrize(
    ("tokens", "width"), [(1, 64), (64, 64), (1, 63)], ids=["small_tiles", "large_tiles", "strided"]
)
def test_every_variant(tokens, width, rank, dtype, sm90):
    for hidden_dtype in (torch.float32, dtype):
        case = Case(tokens, 1, 1, rank, width, (width,), dtype)
        inputs = lora.make_inputs(case, CPU, hidden_dtype=hidden_dtype)
        lora.run_on_triton(lora.make_plan(inputs), inputs)

    names = {"sort_tokens", "settle", "shrink", "add_partials", "expand"}
    assert {kernel.name for kernel in sm90} == names
    for kernel in sm90:
        ptx = kernel.asm["ptx"]
        assert kernel.asm["cubin"] and kernel.metadata.shared <= MAX_SHARED_BYTES
        assert not re.search(r"\b(atom|red)\.global", ptx)
        if width % 8 == 0:
            assert "ld.global.b16" not in ptx, f"{kernel.name} does not load whole vectors"


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_update_ends_with_an_ordinary_launch(dtype, sm90):
    tilewright.LoraPlan(4, 8, CPU).update(torch.zeros(8, dtype=dtype), backend="triton")
    assert [kernel.name for kernel in sm90] == ["sort_tokens", "settle"]
    for kernel in sm90:
        assert not kernel.metadata.launch_pdl and "griddepcontrol" not in kernel.asm["ptx"]


def test_warmup_reaches_every_variant(sm90):
    plan = tilewright.LoraPlan(3, 300, CPU)

    def step(tokens):
        lora.run_on_triton(plan, lora.mixed_inputs(Case(tokens, 1, 3, 16, 1024, (64, 8)), CPU))

    tilewright.warmup(step, 300)
    warm = {kernel.hash for kernel in sm90}
    for tokens in range(1, 301):
        step(tokens)
    assert {kernel.hash for kernel in sm90} == warm
