"""The indexer's Triton kernels compile for Hopper as their tiles intend, with no GPU at hand."""

import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton

import tilewright
from kernels.indexer import cases, fp8
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests.harness.compilation import registers_and_spills
from tests.indexer.support import pack, prolog_step, some_tokens, topk_step
from tilewright.ops.indexer.topk import scratch
from tilewright.ops.indexer.topk.triton import config
from tilewright.ops.indexer.triton.sizes import H100

CPU = torch.device("cpu")
SM_REGISTERS, SM_SHARED_BYTES, RESERVED_BYTES = 1 << 16, 228 << 10, 1 << 10


@pytest.fixture(scope="module")
def prolog():
    """Calls the prolog at DeepSeek's sizes, on up to 1100 tokens."""
    inputs, packed = make_inputs(replace(cases.DEEPSEEK, tokens=1100), CPU), []

    def step(tokens):
        if not packed:
            packed.append(pack(inputs["w"], "triton"))
        arguments = some_tokens(inputs, slice(tokens)) | {"w": packed[0]}
        tilewright.indexer_prolog(**arguments, backend="triton")

    return step


def topk(sequences, new, context=4096):
    topk_step("triton")(**make_search(cases.deepseek_search(sequences, new, context), CPU))


def usage(kernel, folder):
    """The programs that an SM holds at once, and the bytes that each thread spills."""
    registers, spilled = registers_and_spills(kernel, folder)
    by_registers = SM_REGISTERS // (triton.cdiv(registers, 8) * 8 * 32 * kernel.metadata.num_warps)
    return min(by_registers, SM_SHARED_BYTES // (kernel.metadata.shared + RESERVED_BYTES)), spilled


def assert_sound(kernels):
    for kernel in kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= H100.shared_bytes
        assert not re.search(r"\b(atom|red)\.global", kernel.asm["ptx"])


@pytest.mark.parametrize(("tokens", "resident"), [(8, 1), (128, 2), (512, 2), (1100, 2)])
def test_the_prolog(tokens, resident, prolog, sm90, tmp_path):
    prolog(tokens)
    assert [kernel.name for kernel in sm90] == ["project_hidden", "encode_heads"]
    assert_sound(sm90)
    project, encode = sm90
    for kernel, operands in ((project, "bf16"), (encode, "s8")):
        ptx = kernel.asm["ptx"]
        instruction = "wgmma.mma_async" if tokens > 16 else "mma.sync"
        assert re.search(rf"{instruction}\S*\.{operands}\.{operands}", ptx)
        assert "cp.async.cg" in ptx and "ld.global.b8" not in ptx
    assert usage(project, tmp_path)[1] == 0
    programs, spilled = usage(encode, tmp_path)
    assert programs >= resident and spilled <= 64
    assert "fma.rn.f32" not in encode.asm["ptx"], "a fused product would skip a rounding"


@pytest.mark.parametrize("tokens", [8, 512])
@pytest.mark.parametrize(("operands", "name"), [(fp8.E4M3, "e4m3"), (torch.bfloat16, "bf16")])
def test_the_prolog_in_fp8(operands, name, tokens, sm90, tmp_path):
    sizes = replace(cases.GLM5, tokens=tokens, hidden=256, heads=2, hadamard=None)
    prolog_step("triton")(**fp8.make_inputs(fp8.Case(sizes, operands), CPU))
    assert_sound(sm90)
    assert tokens <= 16 or re.search(rf"wgmma\S*\.{name}\.{name}", sm90[1].asm["ptx"])
    assert usage(sm90[1], tmp_path)[1] <= 64


def test_only_the_second_launch_starts_early_and_it_waits(prolog, sm90):
    prolog(8)
    project, encode = sm90
    assert not project.metadata.launch_pdl and encode.metadata.launch_pdl
    assert "griddepcontrol.launch_dependents" in project.asm["ptx"]
    assert "griddepcontrol.wait" in encode.asm["ptx"]


@pytest.mark.parametrize(("new", "tiles"), [(2, config.DECODE), (300, config.PREFILL)])
def test_the_topk(new, tiles, sm90, tmp_path):
    topk(1, new)
    assert [kernel.name for kernel in sm90] == ["score_keys", "select_keys"]
    assert_sound(sm90)
    for kernel, resident in zip(sm90, (tiles.resident, 2), strict=True):
        programs, spilled = usage(kernel, tmp_path)
        assert programs >= resident and spilled == 0
    ptx = sm90[0].asm["ptx"]
    assert re.search(r"wgmma\.mma_async\S*\.s8\.s8", ptx) and "cp.async.cg" in ptx
    assert not re.search(r"(fma|mul|add)\S*\.ftz", ptx), "products are read as subnormal numbers"


def test_the_topk_in_fp8_with_slots_and_no_bounds(sm90, tmp_path):
    inputs = make_search(Search(((2, 4096),), 2048, heads=64, page=64, fp8=True), CPU)
    topk_step("triton")(**inputs | {"cu_seqlens_q": None}, return_slots=True)
    assert_sound(sm90)
    assert [usage(kernel, tmp_path)[1] for kernel in sm90] == [0, 0]
    ptx = sm90[0].asm["ptx"]
    assert re.search(r"wgmma\.mma_async\S*\.e4m3\.e4m3", ptx) and "cp.async.cg" in ptx


def test_sizes_that_fill_no_tile(sm90):
    inputs = make_inputs(Case(hidden=7, rank=5, heads=3, head_dim=30, rope=22), CPU)
    tilewright.indexer_prolog(**inputs | {"w": pack(inputs["w"], "triton")}, backend="triton")
    search = Search(heads=7, head_dim=10, page=3, index_dtype=torch.int64)
    topk_step("triton")(**make_search(search, CPU))
    assert len(sm90) == 4
    assert_sound(sm90)


def test_warmup_reaches_every_variant(prolog, sm90):
    def step(tokens):
        prolog(tokens)
        sequences = 1 if tokens % 3 else 3
        topk(sequences, tokens // sequences, context=tokens)

    tilewright.warmup(step, 1100)
    warm = {kernel.hash for kernel in sm90}
    for tokens in (*range(1, 40), *range(40, 1100, 53), 129, 257, 1025):
        step(tokens)
    assert {kernel.hash for kernel in sm90} == warm


@pytest.mark.parametrize("keys", [655360, scratch.MAX_KEYS])
def test_scratch_stays_under_256_mib(keys, sm90):
    inputs = make_search(cases.deepseek_search(1, 300, 512), CPU)
    inputs["block_table"] = inputs["block_table"][:, :1].expand(-1, keys // 128)
    sizes, new_empty = [], torch.Tensor.new_empty

    def record(*arguments):
        sizes.append((tensor := new_empty(*arguments)).nbytes)
        return tensor

    with mock.patch.object(torch.Tensor, "new_empty", record):
        topk_step("triton")(**inputs)
    assert 4 * keys < sum(sizes) < 256 << 20
