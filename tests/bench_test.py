"""The benchmarks find every case, believe no wrong result, and leave whole files."""

import json
import re
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from kernels.gemm import cases as gemm_cases
from kernels.lora import cases
from kernels.workload import Workload
from tools.bench import chart, timing
from tools.bench.floor import Floor
from tools.bench.main import main
from tools.bench.measure import count_calls

SMALLEST = "decode_t1_l1_r16"


def doubling(device, factor=2.0):
    """In place, so that a check that shared its inputs would fail."""
    return Workload(
        bytes_moved=8e3,
        flops=1e3,
        inputs=lambda: torch.randn(1000, device=device),
        ours=lambda tilewright, x, backend: partial(x.mul_, factor),
        plain=lambda x: partial(x.add_, x),
        expected=lambda x: x.mul_(2),
        tolerance=1e-6,
    )


@pytest.fixture
def bench(device, tmp_path):
    """Runs the command, and returns its exit status and its rows."""

    def run(*arguments):
        rates = ["--bandwidth", "1000", "--tflops", "100"]
        common = ["--device", device.type, "--rounds", "1", "--out", str(tmp_path), *rates]
        status = main([*arguments, *common])
        return status, json.loads((tmp_path / "results.json").read_text())["rows"]

    return run


def test_every_family_is_listed(capsys):
    assert main(["--list"]) == 0
    some = {f"lora/{SMALLEST}", "qknorm_rope/qwen3_t1", "gemm/bf16_16x4096x4096"}
    assert some <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "name", ["fp8_32x4096x14336", "fused_int8_32x8192x1536", "mixed_bf16_int8_16x4096x4096"]
)
def test_a_gemm_case_and_its_plain_form_agree_with_the_oracle(name, bench, monkeypatch):
    case = replace(gemm_cases.NAMED[name], m=32, n=48, k=64)
    monkeypatch.setattr(gemm_cases, "BENCHMARKS", {name: partial(gemm_cases.workload, case)})
    status, (row,) = bench("gemm")
    assert (status, row["right"]) == (0, True)
    assert row["plain_error"] < 5e-3


def test_a_real_case_gives_a_table_json_and_a_chart(bench, device, tmp_path, capsys):
    on_gpu = device.type == "cuda"
    status, (row,) = bench("lora", "--match", SMALLEST, "--backend", "cuda" if on_gpu else "torch")
    assert (status, row["case"], row["right"]) == (0, f"lora/{SMALLEST}", True)
    assert row["floor_us"] == pytest.approx(cases.BENCHMARKS[SMALLEST](device).bytes_moved / 1e6)
    assert row["ours_in_graph"] == row["plain_in_graph"] == bool(row["python_us"]) == on_gpu
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.gpu
def test_a_back_end_that_waits_for_the_gpu_is_timed_from_python(bench):
    status, (row,) = bench("lora", "--match", SMALLEST, "--backend", "torch")
    assert (status, row["ours_in_graph"], row["plain_in_graph"]) == (0, False, True)


def test_wrong_results_are_marked_and_fail_the_run(bench, monkeypatch, capsys):
    factors = {"right": 2.0, "off": 2.001, "nan": torch.nan}
    workloads = {name: partial(doubling, factor=factor) for name, factor in factors.items()}
    monkeypatch.setattr(cases, "BENCHMARKS", workloads)
    status, rows = bench("lora")
    assert (status, [row["right"] for row in rows]) == (1, [True, False, False])
    assert rows[2]["error"] is None
    assert capsys.readouterr().out.count("WRONG") == 2


def test_plain_pytorch_stands_in_for_a_missing_oracle(bench, monkeypatch):
    def workload(factor, device):
        return replace(doubling(device, factor), expected=None)

    monkeypatch.setattr(cases, "BENCHMARKS", {str(f): partial(workload, f) for f in (2.0, 3.0)})
    assert [row["right"] for row in bench("lora")[1]] == [True, False]


def test_a_declined_case_fails_the_run_but_not_the_other_cases(bench, monkeypatch, capsys):
    workloads = {"declined": cases.BENCHMARKS[SMALLEST], "served": doubling}
    monkeypatch.setattr(cases, "BENCHMARKS", workloads)
    status, rows = bench("lora", "--backend", "ascend")
    assert (status, [row["case"] for row in rows]) == (1, ["lora/served"])
    assert re.search("lora/declined did not run: .* ascend back end", capsys.readouterr().err)


def test_a_failed_write_keeps_the_earlier_files(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "BENCHMARKS", {"first": doubling})
    bench("lora")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(cases, "BENCHMARKS", {"second": doubling})
    monkeypatch.setattr(chart, "draw", None)
    with pytest.raises(TypeError):
        bench("lora")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_floor_is_the_slower_of_memory_and_arithmetic(device):
    floor = Floor(device, bandwidth=1000, tflops=100)
    workload = replace(doubling(device), bytes_moved=3e6, flops=1e8)
    assert floor.microseconds(workload) == pytest.approx(3)
    assert floor.microseconds(replace(workload, flops=8e8)) == pytest.approx(8)
    assert floor.microseconds(replace(workload, flops=8e8, dtype=torch.int8)) == pytest.approx(4)


def test_the_floor_measures_rates_that_it_is_not_given(device):
    floor = Floor(device, None, None)
    assert 0 < floor.bandwidth < 2e4
    assert 0 < floor.tflops < 1e4


def test_times_are_per_step_and_leave_out_the_first_round(monkeypatch):
    now, costs = [0.0], iter([9.0, 9.0, 1e-6, 3e-6])
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def step():
        now[0] += next(costs)

    (result,) = timing.time_in_turn([[step, step]], torch.device("cpu"), rounds=1)
    assert result.microseconds == pytest.approx(2)


def test_python_time_is_shared_among_the_calls_of_a_step(device):
    workload = cases.BENCHMARKS[SMALLEST](device)
    assert count_calls(workload, workload.inputs(), "torch") == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lorra"], "must be one of .*lora.* got 'lorra'"),
        (["--match", "nothing"], "no case has 'nothing'"),
        (["--rounds", "0"], "must be positive, got 0"),
        (["--bandwidth", "nan"], "must be positive, got nan"),
        (["--out", __file__], "--out must be a folder"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search(message, capsys.readouterr().err)
