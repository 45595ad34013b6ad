"""Which CUDA kernel a call gets, and why a config gets none. Deciding needs no GPU."""

import json
import subprocess
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels.gemm.cases import BF16, E4M3, FP16, FP32, FP64, INT8, Case
from kernels.gemm.configs import ON_DEMAND
from tests import harness
from tests.gemm.support import cuda_problem
from tests.harness import hopper
from tests.harness.hopper import H200
from tilewright import GemmConfig
from tilewright.ops.gemm.cuda import candidates as listing
from tilewright.ops.gemm.cuda import kernels, pinning, tuning
from tilewright.ops.gemm.cuda.candidates import persistent_widths, resident_clusters
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.kernels import PREBUILT
from tilewright.ops.gemm.cuda.shortlist import shortlist

NUM_SMS = H200.num_sms

candidates = partial(listing.candidates, num_sms=NUM_SMS)


def chosen(case):
    return tuning.fastest(list(candidates(cuda_problem(case))), H200)


def resolved(case, **fields):
    return pinning.resolve(GemmConfig(**fields), cuda_problem(case), H200)


@pytest.mark.parametrize("dtype", [BF16, FP16, E4M3, INT8], ids=str)
def test_few_rows_spread_over_the_gpu_and_many_hide_their_epilogues(dtype):
    few, many = (chosen(Case(*s, dtype, out=BF16)) for s in [(16, 4096, 14336), (4096,) * 3])
    assert few.kernel.schedule == "swap_ab"
    assert 4096 // few.kernel.tile[1] * few.splits >= 0.9 * NUM_SMS
    assert many.kernel.schedule == ("overlap" if dtype == E4M3 else "pingpong")


@pytest.mark.parametrize("scales", [{}, {"scales": "block"}], ids=str)
@pytest.mark.parametrize("k", [128, 256])
def test_with_a_short_k_many_rows_of_fp8_hide_their_epilogues(k, scales):
    few, many = (chosen(Case(m, 4096, k, E4M3, out=BF16, **scales)) for m in (128, 2049))
    assert (few.kernel.schedule, many.kernel.schedule) == ("persistent", "overlap")


def test_a_long_k_with_block_scales_overlaps_its_promotion():
    case = Case(8191, 4096, 14336, E4M3, out=BF16, scales="block")
    assert chosen(case).kernel.schedule == "overlap"


@pytest.mark.parametrize("weights", [(2560, 8192), (8192, 2048), (8192, 3584)], ids=str)
def test_one_row_past_a_tile_does_not_take_pingpong(weights):
    assert chosen(Case(4097, *weights)).kernel.schedule == "persistent"


def test_narrow_tiles_in_one_wave_share_their_rows_in_a_large_cluster():
    assert chosen(Case(257, 2560, 8192)).cluster == 4


@pytest.mark.parametrize("layouts", ["rcrr", "rcrc"])
def test_wide_results_are_written_along_their_lines(layouts):
    case = Case(2048, 4096, 512, out=FP32, layouts=layouts)
    assert chosen(case).problem.out.column_stride == 1


def test_transposing_costs_more_where_no_outbox_can_turn_the_results():
    estimate = partial(tuning.nanoseconds, gpu=H200)
    problem = cuda_problem(Case(777, 4104, 4096))
    persistent = [
        choice for choice in candidates(problem) if choice.kernel.schedule == "persistent"
    ]
    turned = next(choice for choice in persistent if choice.problem.is_transposed)._replace(
        splits=2
    )
    ragged = turned._replace(problem=problem._replace(n=4100).transposed())
    assert estimate(ragged) > estimate(turned) < estimate(turned._replace(split_mode="parallel"))


def test_the_table_cannot_transpose_wide_results(monkeypatch):
    wide = cuda_problem(Case(256, 4096, 4096, out=FP32))
    turned = next(choice for choice in candidates(wide) if choice.problem.is_transposed)
    table = {"x": {tuning.key_of(wide): turned.label}}
    monkeypatch.setattr(tuning, "read_table", lambda: table)
    choice = tuning.best(list(candidates(wide)), wide, H200._replace(name="x"))
    assert not choice.problem.is_transposed


@pytest.mark.parametrize("m", [65, 192, 257, 384, 777, 1025, 4097])
def test_odd_row_counts_get_tiles_that_fill_their_waves(m):
    choice = chosen(Case(m, 6144, 4096))
    (high, wide), (*_, down, across) = choice.tiling.clusters(choice.problem), choice.tiling
    blocks = high * wide * down * across
    assert blocks * choice.splits / NUM_SMS / -(-blocks * choice.splits // NUM_SMS) > 0.7


@given(st.integers(1, 40000), st.integers(1, 40000), st.sampled_from([BF16, E4M3, INT8]))
def test_every_persistent_tile_is_one_that_the_kernel_has(m, n, dtype):
    tilings = [
        (choice.kernel, choice.tiling)
        for choice in candidates(cuda_problem(Case(m, n, 256, dtype)))
        if choice.kernel.schedule == "persistent"
    ]
    assert 0 < len(tilings) < 400
    for kernel, (rows, columns, down, across) in tilings:
        assert columns in persistent_widths(kernel, rows)
        assert rows * columns <= 128 * 256
        assert {down, across} <= {1, 2, 4}


def test_fp8_tiles_leave_registers_for_a_partial_sum():
    choices = candidates(cuda_problem(Case(8192, 8192, 256, E4M3)))
    assert max(c.tiling.columns for c in choices if c.kernel.schedule == "persistent") == 208


@pytest.mark.parametrize("shape", [(512, 4096, 14336), (128, 8192, 8192), (1024, 2048, 4096)])
def test_no_choice_counts_on_sms_that_large_clusters_leave_unused(shape):
    choice = chosen(Case(*shape))
    (high, wide), (*_, down, across) = choice.tiling.clusters(choice.problem), choice.tiling
    assert high * wide <= resident_clusters(down * across, NUM_SMS)
    assert resident_clusters(4, NUM_SMS) == 30


@given(st.integers(1, 5000), st.integers(1, 500), st.sampled_from([(6144, 4096), (1280, 8192)]))
def test_fewer_rows_are_never_expected_to_take_much_longer(m, more, weights):
    few, many = (chosen(Case(rows, *weights)) for rows in (m, m + more))
    estimate = partial(tuning.nanoseconds, gpu=H200)
    assert estimate(few) <= 1.1 * estimate(many)


@given(st.integers(1, 5000), st.integers(1, 30000), st.integers(1, 1000))
def test_no_run_is_empty_and_the_rows_never_decide_an_invariant_split(m, n, vectors):
    problem = cuda_problem(Case(m, n, 16 * vectors))
    assert all(1 <= c.splits <= min(c.steps, 8) for c in candidates(problem))
    splits = listing.invariant_splits(problem._replace(m=1))
    choices = shortlist(problem, H200, listing.invariant_splits(problem))
    assert {c.splits * c.runs for c in choices} == {splits} and splits <= choices[0].steps
    assert any(choice.cluster == 1 for choice in choices)


@given(st.integers(513, 40000), st.sampled_from([(6144, 4096), (1280, 8192), (4096, 14336)]))
def test_the_shortlist_is_of_this_problem_and_nearly_has_the_best(m, weights):
    problem = cuda_problem(Case(m, *weights))
    few, estimate = shortlist(problem, H200), partial(tuning.nanoseconds, gpu=H200)
    assert {choice.problem for choice in few} <= {problem, problem.transposed()}
    assert min(map(estimate, few)) <= 1.08 * min(map(estimate, candidates(problem)))


@pytest.mark.parametrize("case", [Case(), Case(a=E4M3, scales="block")], ids=str)
def test_close_row_counts_weigh_the_candidates_once(case, monkeypatch):
    shortlist(cuda_problem(replace(case, m=4100, n=256, k=256)), H200)
    monkeypatch.setattr(tuning, "nanoseconds", None)
    assert shortlist(cuda_problem(replace(case, m=4150, n=256, k=256)), H200)


@pytest.mark.parametrize("fields", [{"split_k": 2}, {"stages": 2}])
@pytest.mark.parametrize("case", [Case(k=1001, layouts="rrrr"), Case(layouts="ccrr")], ids=str)
def test_in_batch_invariant_mode_the_rows_never_decide_on_tensor_cores(case, fields):
    with harness.batch_invariant():
        for m in (1, 2, 8):
            assert not list(candidates(cuda_problem(replace(case, m=m))))
            assert resolved(replace(case, m=m), **fields).kernel.schedule == "simt"


@pytest.mark.parametrize("case", [Case(k=36), Case(a=FP32), Case(a=BF16, b=INT8)], ids=str)
def test_other_operands_have_no_prebuilt_tensor_core_kernel(case):
    assert not list(candidates(cuda_problem(case)))


def test_the_table_overrides_the_model_only_with_a_choice_that_is_open(monkeypatch):
    problem = cuda_problem(Case(13, 4096, 4096))
    choices = list(candidates(problem))
    rule = tuning.fastest(choices, H200)
    other = next(choice for choice in choices if choice.splits == 7)
    monkeypatch.setattr(tuning, "read_table", lambda: {"x": {"bf16 1x16x4096x4096": other.label}})
    assert tuning.best(choices, problem, H200._replace(name="x")) == other != rule
    assert tuning.best(choices, problem, H200._replace(name="y")) == rule
    assert tuning.best([rule], problem, H200._replace(name="x")) == rule


def assert_open(entries):
    assert entries
    for key, label in entries:
        name, sizes = key.split()
        _, m, n, k = map(int, sizes.split("x"))
        problem = cuda_problem(Case(m, n, k, {"bf16": BF16, "e4m3": E4M3}[name]))
        assert label in {choice.label for choice in candidates(problem)}, key


def test_the_table_names_choices_that_are_open():
    assert_open([entry for gpu in tuning.read_table().values() for entry in gpu.items()])


def test_the_changelogs_upgrade_step_mends_an_old_table():
    old = {
        "bf16 1x128x4096x4096": "linear_bf16_bf16_tn_f32_256x128x64_4_2x1 64x64x2x1 / 1",
        "bf16 1x16x2560x8192": "skinny_bf16_bf16_tn_f32_16x64x64_8_1x1 16x64x1x1 / 5",
    }
    sed = ["sed", 's/"linear_/"persistent_/; s/"skinny_/"swap_ab_/']
    assert_open(json.loads(subprocess.check_output(sed, input=json.dumps(old), text=True)).items())


def test_each_prebuilt_kernel_is_in_one_source():
    text = "".join(kernels.prebuilt_sources())
    assert [text.count(f"({kernel.name},") for kernel in PREBUILT] == [1] * len(PREBUILT)


@pytest.mark.parametrize("name", ON_DEMAND)
def test_a_config_gets_what_it_pins(name):
    case, fields = ON_DEMAND[name]
    kernel = resolved(replace(case, m=32), **fields).kernel
    assert kernel not in PREBUILT
    assert (kernel.accumulator == "f16") == ("accumulator" in fields)
    assert all(getattr(kernel, field) == fields[field] for field in fields.keys() - {"accumulator"})


def test_an_open_config_prefers_a_prebuilt_kernel_and_then_the_first_schedule_that_fits():
    assert resolved(Case(layouts="rrrr"), schedule="cooperative").kernel in PREBUILT
    assert resolved(Case(), tile=(128, 256, 64)).kernel.schedule == "cooperative"
    assert resolved(Case(3, 5, 7), schedule="simt").kernel in PREBUILT
    assert resolved(Case(), tile=(64, 64, 64)).kernel.schedule == "pingpong"
    assert resolved(Case(a=FP64), tile=(64, 64, 16)).kernel.schedule == "multistage"
    assert resolved(Case(a=FP32), tile=(64, 64, 16)).kernel.schedule == "simt"


@pytest.mark.parametrize(
    ("case", "schedule", "fields", "reason"),
    [
        (Case(), "cooperative", {"tile": (64, 128, 64)}, r"multiples of \(128, 8, 16\)"),
        (Case(), "cooperative", {"stages": 8}, "225 KiB of shared memory, and its stages take 256"),
        (Case(), "pingpong", {"tile": (256, 256, 32)}, "too few registers"),
        (Case(), "pingpong", {"cluster": (3, 1)}, "sides of 1, 2 or 4"),
        (Case(), "pingpong", {"stages": 1}, "at least 2 stages"),
        (Case(k=36), "pingpong", {}, "of a that are contiguous and start on 16 bytes"),
        (Case(a=FP64), "cooperative", {}, "no fp64"),
        (Case(a=FP32), "multistage", {}, "needs allow_tf32"),
        (Case(a=E4M3, layouts="rrrr"), "cooperative", {}, "row-major a and a column-major b"),
        (Case(a=E4M3), "pingpong", {"tile": (64, 64, 256)}, "K up to 128"),
        (Case(a=E4M3), "multistage", {}, "no fp8"),
        (Case(), "multistage", {"cluster": (2, 1)}, "no clusters"),
        (Case(), "multistage", {"tile": (96, 64, 32)}, "M and N among"),
        (Case(), "simt", {"stages": 3}, "has 2 stages"),
        (Case(), None, {"tile": (7, 7, 7)}, "cooperative .* pingpong .* multistage .* simt"),
    ],
)
def test_an_impossible_config_gets_a_short_reason(case, schedule, fields, reason):
    with pytest.raises(ValueError, match=f"gemm: no kernel fits config.*{reason}") as refusal:
        resolved(case, schedule=schedule, **fields)
    assert len(str(refusal.value)) < 500


def test_slower_memory_shows_where_memory_bounds():
    with hopper.pretend():
        h100 = Gpu.of(torch.device("cuda"))
    assert h100[1:] == (132, pytest.approx(3113, abs=1))
    few, many = (chosen(Case(m, 28672, 4096)) for m in (16, 8192))
    assert tuning.nanoseconds(few, h100) > 1.3 * tuning.nanoseconds(few, H200)
    assert tuning.nanoseconds(many, h100) < 1.01 * tuning.nanoseconds(many, H200)
