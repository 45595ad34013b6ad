"""Triton loads aligned tensors in 16-byte vectors, and pipelines the mainloops.

A release that stops believing our hints still gives right results, so only the PTX shows it. This
suite stays small, since it runs on the newest Triton too.
"""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import tilewright
from kernels.gated_delta_rule import cases as delta
from kernels.gated_delta_rule import kda_cases as kda
from kernels.gated_delta_rule import net_cases as delta_net
from kernels.gemm import cases as gemm
from kernels.gemm import quantize_cases as quantize
from kernels.indexer import cases as indexer
from kernels.indexer.inputs import make_inputs, make_search
from kernels.lora import cases as lora
from kernels.qknorm_rope import cases as rope
from kernels.qknorm_rope import norm_cases as norm
from tests.indexer import support as indexer_support
from tests.lora import support as lora_support

CPU = torch.device("cpu")
PIPELINED = {
    "multiply",
    "shrink",
    "scan_chunks",
    "kda_scan",
    "project_hidden",
    "encode_heads",
    "score_keys",
    "select_keys",
}
WIDE_LOAD = re.compile(r"ld\.global\S*\.(?:v4\.b32|v2\.b64)|cp\.async\.cg")


def run_gemm(case):
    tilewright.gemm(**gemm.make_inputs(case, CPU), backend="triton")


def run_quantize(case):
    tilewright.quantize_fp8(**quantize.make_inputs(case, CPU), backend="triton")


def run_norm(case):
    tilewright.rms_norm(**norm.make_inputs(case, CPU), backend="triton")


def run_lora(tokens):
    inputs = lora_support.make_inputs(lora.Case(tokens, 1, 1, 16, 1024, (256,)), CPU)
    lora_support.run_on_triton(lora_support.make_plan(inputs), inputs)


def run_path(family, path):
    inputs = family.make_inputs(family.PATHS[path], CPU)
    family.op_for(tilewright, inputs)(**inputs, backend="triton")


def run_prolog(tokens):
    inputs = make_inputs(replace(indexer.DEEPSEEK, tokens=tokens), CPU)
    inputs["w"] = indexer_support.pack(inputs["w"], "triton")
    tilewright.indexer_prolog(**inputs, backend="triton")


def run_topk(queries):
    search = make_search(indexer.deepseek_search(1, queries, 4096), CPU)
    indexer_support.topk_step("triton")(**search)


# With the wide loads in each kernel's PTX under the pinned Triton. A mere "some" would miss a
# kernel that keeps one operand's and loses another's.
CALLS = {
    "gemm_small": (partial(run_gemm, gemm.Case(16, 256, 256)), {"multiply": 41}),
    "gemm_large": (partial(run_gemm, gemm.Case(2048, 2048, 256)), {"multiply": 40}),
    "gemm_fp8": (partial(run_gemm, gemm.Case(64, 256, 256, gemm.E4M3)), {"multiply": 16}),
    "gemm_block_fp8": (
        partial(run_gemm, gemm.Case(64, 256, 256, gemm.E4M3, scales="block")),
        {"multiply": 16},
    ),
    "quantize_fp8": (partial(run_quantize, quantize.Case(64, 256)), {"quantize_groups": 4}),
    "gemm_split": (
        partial(run_gemm, gemm.Case(16, 256, 4096, layouts="rrrr")),
        {"multiply": 42, "add_parts": 1},
    ),
    "lora_decode": (partial(run_lora, 1), {"shrink": 24, "expand": 4}),
    "lora_prefill": (partial(run_lora, 64), {"shrink": 27, "expand": 38}),
    "delta_rule_decode": (partial(run_path, delta, "decode_engine"), {"decode": 8}),
    "delta_rule_prefill": (
        partial(run_path, delta, "engine"),
        {"prepare_chunks": 16, "scan_chunks": 90},
    ),
    "kda_decode": (partial(run_path, kda, "decode_engine"), {"decode": 8}),
    "kda_prefill": (partial(run_path, kda, "engine"), {"kda_prepare": 22, "kda_scan": 98}),
    "delta_net_step": (partial(run_path, delta_net, "step"), {"step": 4}),
    "qknorm_rope": (partial(run_path, rope, "qwen3"), {"norm_rotate_store": 8}),
    "qknorm_rope_store": (partial(run_path, rope, "store_fp8"), {"norm_rotate_store": 12}),
    "rms_norm": (partial(run_norm, norm.Case(2, 4096)), {"normalise_rows": 10}),
    "indexer_prolog": (partial(run_prolog, 128), {"project_hidden": 48, "encode_heads": 100}),
    "indexer_topk_decode": (partial(run_topk, 2), {"score_keys": 24, "select_keys": 53}),
    "indexer_topk_prefill": (partial(run_topk, 300), {"score_keys": 32, "select_keys": 53}),
}


@pytest.mark.parametrize("call", CALLS)
def test_loads_are_wide_and_pipelined(call, sm90):
    run, min_loads = CALLS[call]
    run()
    assert min_loads.keys() <= {kernel.name for kernel in sm90}
    for kernel in sm90:
        ptx = kernel.asm["ptx"]
        assert len(WIDE_LOAD.findall(ptx)) >= min_loads.get(kernel.name, 0), kernel.name
        assert "cp.async.cg" in ptx or kernel.name not in PIPELINED, kernel.name
