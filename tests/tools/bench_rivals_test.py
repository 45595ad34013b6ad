"""Each case meets the rivals that can serve it, and they get their inputs rightly laid out."""

from types import SimpleNamespace

import pytest
import torch

from kernels.gemm import grouped_cases
from kernels.gemm.cases import BF16, E4M3, Case, make_inputs
from tools.bench import rivals
from tools.bench.rivals import gemm, grouped_gemm

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("case", "names"),
    [
        ("gemm/bf16_16x4096x4096", "cublas deepgemm"),
        ("gemm/int8_32x8192x1536", "cublas"),
        ("gemm/scaled_int8_32x4096x14336", "vllm"),
        ("gemm/fused_int8_32x8192x1536", ""),
        ("gemm/grouped_bf16_up_t64", "deepgemm deepgemm_masked grouped_mm vllm"),
        ("gemm/grouped_e4m3_dsv3_tp8_up/t512", "deepgemm deepgemm_masked vllm"),
        ("gemm/grouped_e4m3_dsv3_tp8_up/t2049", "deepgemm vllm"),
        ("gated_delta_rule/kda_prefill_kimi48b_tp8_unbounded/t7", "fla"),
        ("gated_delta_rule/net_step_b16_drafts4_h32", "vllm_drafts"),
        ("gated_delta_rule/net_step_b16_records4_h32", ""),
        ("gated_delta_rule/net_prefill_mixed_cached_h32", ""),
        ("lora/moe_t1_l1_r16", "sglang"),
        ("qknorm_rope/qwen3_t1", "sglang"),
        ("qknorm_rope/rms_norm_t32", ""),
    ],
)
def test_a_case_meets_the_rivals_that_serve_it(case, names):
    contest = rivals.contest_of(case)
    assert sorted(contest.rivals if contest else []) == names.split()


def test_what_vllm_ships_goes_by_vllms_version(monkeypatch):
    monkeypatch.setattr(rivals.Library, "installed", lambda library: True)
    titles = rivals.versions(["deepgemm", "marlin", "grouped_mm"]).keys()
    assert titles - {"CUDA"} == {"torch", "Triton", "vLLM"}


def test_cublas_gets_no_block_scales_that_it_would_misread():
    with pytest.raises(ValueError, match="multiple of 512"):
        gemm.cublas_in_blocks([make_inputs(Case(4, 128, 256, E4M3, scales="block"), CPU)])


def widened(operand, rows_per_scale):
    if isinstance(operand, torch.Tensor):
        return operand.double()
    codes, scales = operand
    if rows_per_scale == 1:
        assert (scales.stride(-2), scales.stride(-1) % 4) == (1, 0)
    scales = scales.repeat_interleave(rows_per_scale, -2).repeat_interleave(128, -1)
    return codes.double() * scales


@pytest.fixture
def stand_in_for_deepgemm(monkeypatch):
    tiles = []

    def contiguous(a, weights, out, owners):
        a, weights = widened(a, 1), widened(weights, 128)
        assert owners.dtype == torch.int32 and len(owners) % tiles[-1] == 0
        for start in range(0, len(a), tiles[-1]):
            rows = slice(start, start + tiles[-1])
            out[rows] = a[rows] @ weights[owners[start]].T

    def masked(a, weights, out, loads, mean):
        a, weights = widened(a, 1), widened(weights, 128)
        assert loads.dtype == torch.int32 and mean > 0
        for group, load in enumerate(loads.tolist()):
            out[group, :load] = a[group, :load] @ weights[group].T

    kernels = {
        f"m_grouped_{kind}_gemm_nt_{kernel.__name__}": kernel
        for kind in ("bf16", "fp8")
        for kernel in (contiguous, masked)
    }
    library = SimpleNamespace(set_mk_alignment_for_contiguous_layout=tiles.append, **kernels)
    monkeypatch.setattr(grouped_gemm, "deep_gemm", lambda: library)


@pytest.mark.usefixtures("stand_in_for_deepgemm")
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize(
    ("rival", "dtype"),
    [
        (grouped_gemm.deepgemm, BF16),
        (grouped_gemm.deepgemm, E4M3),
        (grouped_gemm.deepgemm_masked, BF16),
        (grouped_gemm.deepgemm_masked, E4M3),
        (grouped_gemm.grouped_mm, BF16),
    ],
)
def test_groups_are_laid_out_for_a_rival_and_found_again(rival, dtype, tokens):
    workload = grouped_cases.workload(tokens, 12, 128, 256, dtype, CPU)
    inputs = workload.inputs()
    (step,) = rival([inputs])
    assert workload.error(step(), workload.expected(inputs)) <= workload.tolerance
