"""The benchmarks find every case, believe no wrong result, and leave whole files."""

import json
import re
import time
from dataclasses import replace
from functools import partial

import pytest
import torch
from matplotlib.colors import to_hex

from kernels.gated_delta_rule import kda_cases
from kernels.gemm import cases as gemm_cases
from kernels.indexer import cases as indexer_cases
from kernels.lora import cases, linear_cases, moe_cases
from kernels.models import Model, Moe
from kernels.workload import Workload
from tools.bench import chart, measure, report, results, rivals, timing
from tools.bench.floor import Floor
from tools.bench.main import main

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
def bench(device, tmp_path, only_lora_apply):
    """Runs the command, and returns its exit status and its rows."""

    def run(*arguments, against=()):
        rates = ["--bandwidth", "1000", "--tflops", "100"]
        common = ["--device", device.type, "--rounds", "1", "--out", str(tmp_path), *rates]
        status = main([*arguments, *common, "--rivals", *against])
        return status, json.loads((tmp_path / "results.json").read_text())["rows"]

    return run


def test_every_family_and_contest_has_cases_and_every_library_a_contest(capsys):
    assert main(["--list"]) == 0
    names = set(capsys.readouterr().out.split())
    assert {f"lora/{SMALLEST}", "qknorm_rope/qwen3_t1", "gemm/bf16_16x4096x4096"} <= names
    assert {"gated_delta_rule/net_step_b1_h32", "gated_delta_rule/kda_decode_b1_h32"} <= names
    contested = {entry.op for name in names if (entry := rivals.contest_of(name))}
    assert contested == {entry.op for entry in rivals.CONTESTS}
    assert {name for entry in rivals.CONTESTS for name in entry.rivals} == set(rivals.LIBRARIES)


UNFUSED = ["bf16_16x4096x4096", "fp8_32x4096x14336", "int8_32x8192x1536"]
FUSED = ["fused_int8_32x8192x1536", "mixed_bf16_int8_16x4096x4096", "block_fp8_16x4096x12288"]


@pytest.mark.parametrize("name", UNFUSED + FUSED)
def test_a_gemm_case_its_plain_form_and_cublas_agree_with_the_oracle(name, bench, monkeypatch):
    case = replace(gemm_cases.NAMED[name], m=32, n=48, k=256)
    monkeypatch.setattr(gemm_cases, "BENCHMARKS", {name: partial(gemm_cases.workload, case)})
    status, (row,) = bench("gemm", "--match", name, against=["cublas"] * (name in UNFUSED))
    assert (status, row["right"], row["failures"]) == (0, True, {})
    assert list(row["rivals"]) == ["cuBLAS"] * (name in UNFUSED)
    assert row["plain"]["error"] < 5e-3


@pytest.mark.parametrize("name", ["kda_prefill_1x8192_h32", "kda_decode_b1_h32"])
def test_a_kda_case_and_its_plain_form_agree_with_the_oracle(name, bench, monkeypatch):
    case = replace(kda_cases.BENCHMARK_CASES[name], lengths=(3,), heads=2)
    monkeypatch.setattr(kda_cases, "BENCHMARKS", {name: partial(kda_cases.workload, case)})
    status, (row,) = bench("gated_delta_rule", "--match", name)
    assert (status, row["right"], row["failures"]) == (0, True, {})
    assert row["plain"]["error"] < 5e-5


def test_adapters_on_experts_and_their_plain_form_agree_with_the_oracle(bench, monkeypatch):
    model = Moe(hidden=32, inner=48, experts=6, top_k=2).shard(2)
    workload = partial(moe_cases.workload, model, 8, cases.even_batch(3, 2, 2))
    monkeypatch.setattr(moe_cases, "BENCHMARKS", {"moe_tiny": workload})
    status, (row,) = bench("lora", "--match", "moe")
    assert (status, row["right"], row["failures"]) == (0, True, {})
    assert row["plain"]["error"] < 5e-3


def test_a_layer_with_its_adapters_and_its_plain_form_agree_with_the_oracle(bench, monkeypatch):
    model = Model(hidden=16, q_heads=2, kv_heads=1, intermediate=24, head_dim=8)
    batch = cases.Batch(torch.tensor([0, -1, 2, 2]), 3, prefill=False, ranks=(8, 4, 2))
    workload = partial(linear_cases.workload, model, 8, batch)
    monkeypatch.setattr(linear_cases, "BENCHMARKS", {"linear_tiny": workload})
    status, (row,) = bench("lora", "--match", "linear")
    assert (status, row["right"], row["failures"]) == (0, True, {})
    assert row["plain"]["error"] < 5e-3
    base, adapters, read, written = 1920, 232, 72, 112
    moved = 2 * (base + (8 + 2) * adapters + 4 * (read + written))
    assert workload(torch.device("cpu")).bytes_moved == moved


def test_a_real_case_gives_a_table_and_json(bench, device, tmp_path, capsys):
    on_gpu = device.type == "cuda"
    status, (row,) = bench("lora", "--match", SMALLEST, "--backend", "cuda" if on_gpu else "torch")
    assert (status, row["case"], row["right"]) == (0, f"lora/{SMALLEST}", True)
    assert row["floor_us"] == pytest.approx(cases.BENCHMARKS[SMALLEST](device).bytes_moved / 1e6)
    assert row["ours"]["in_graph"] == row["plain"]["in_graph"] == bool(row["python_us"]) == on_gpu
    assert (tmp_path / "results.md").read_text() in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"results.md", "results.json"}


@pytest.mark.gpu
def test_a_back_end_that_waits_for_the_gpu_is_timed_from_python(bench):
    status, (row,) = bench("lora", "--match", SMALLEST, "--backend", "torch")
    assert (status, row["ours"]["in_graph"], row["plain"]["in_graph"]) == (0, False, True)


def test_wrong_results_are_marked_and_fail_the_run(bench, monkeypatch, capsys):
    factors = {"right": 2.0, "off": 2.001, "nan": torch.nan}
    workloads = {name: partial(doubling, factor=factor) for name, factor in factors.items()}
    monkeypatch.setattr(cases, "BENCHMARKS", workloads)
    status, rows = bench("lora")
    assert (status, [row["right"] for row in rows]) == (1, [True, False, False])
    assert rows[2]["ours"]["error"] is None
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


def test_a_failed_write_keeps_the_earlier_files_and_the_new_rows(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "BENCHMARKS", {"first": doubling})
    bench("lora")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(cases, "BENCHMARKS", {"second": doubling})
    monkeypatch.setattr(report, "markdown", None)
    with pytest.raises(TypeError):
        bench("lora")
    assert {path: path.read_bytes() for path in before} == before
    assert "lora/second" in (tmp_path / "unfinished.json").read_text()


def test_plain_pytorch_and_cases_can_be_left_out(bench, monkeypatch, capsys):
    def workload(device):
        return replace(doubling(device), plain=None)

    monkeypatch.setattr(cases, "BENCHMARKS", {"kept": workload, "long": None, "odd": None})
    status, (row,) = bench("lora", "--no-plain", "--skip", "long", "odd")
    assert (status, row["plain"], row["failures"]) == (0, None, {})
    assert "PyTorch" not in capsys.readouterr().out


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
    assert measure.count_calls(workload, workload.inputs(), "torch") == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lorra"], "must be one of .*lora.* got 'lorra'"),
        (["--match", "nothing"], "no case has 'nothing'"),
        (["--rivals", "vlm"], "invalid choice: 'vlm'"),
        (["--redraw", __file__], "bench_test.py holds no results"),
        (["--redraw", "absent.json"], "absent.json holds no results"),
        (["--rounds", "0"], "must be positive, got 0"),
        (["--bandwidth", "nan"], "must be positive, got nan"),
        (["--out", __file__], "--out must be a folder"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert re.search(message, capsys.readouterr().err)


# Rivals


def scaling(factor):
    return lambda sets: [partial(x.mul_, factor) for x in sets]


@pytest.fixture
def contest(monkeypatch):
    """Makes these the only rivals, on two cases. Ours take 10 and 40 us; they take 20, 30..."""

    def enter(**set_ups):
        libraries = {name: rivals.Library(name.title(), "json", "no-metadata") for name in set_ups}
        libraries["absent"] = rivals.Library("Absent", "no_such_module", "absent-kernels")
        monkeypatch.setattr(rivals, "LIBRARIES", libraries)
        entry = rivals.Contest("Doubling", "lora/", set_ups | {"absent": None})
        monkeypatch.setattr(rivals, "CONTESTS", [entry])
        monkeypatch.setattr(cases, "BENCHMARKS", {"won": doubling, "lost": doubling})
        ours = iter([10.0, 40.0])

        def time_runs(runs, device, rounds):
            times = [next(ours), *range(20, 10 + 10 * len(runs), 10)]
            return [timing.Timing(us, True) for us in times]

        monkeypatch.setattr(measure, "time_runs", time_runs)
        monkeypatch.setattr(measure, "python_microseconds", lambda *_: 1.0)
        return list(libraries)

    return enter


def test_the_ratio_is_to_the_fastest_right_rival(bench, contest, tmp_path, capsys):
    def broken(sets):
        raise ImportError("no kernel\nfor this GPU")

    def brittle(sets):
        once = iter([sets[0]])
        return [lambda: next(once).mul_(2)]

    failing = {"off": scaling(2.1), "nan": scaling(torch.nan), "broken": broken, "brittle": brittle}
    status, rows = bench("lora", against=contest(**failing, fast=scaling(2), slow=scaling(2)))
    assert (status, [list(row["rivals"]) for row in rows]) == (0, [["Fast", "Slow"]] * 2)
    table = (tmp_path / "results.md").read_text()
    assert table in capsys.readouterr().out
    for text in (
        "2.00x | Fast 20.0, Slow 30.0, Off failed",
        "| Doubling | Fast, Slow | 2 | 1.00x | 0.50x, lost |",
        "Fast (version unknown)",
        "- Absent is left out: absent-kernels is not installed.",
        "- Off on lora/won: wrong, with an error of 5.0e-02",
        "- Nan on lora/won: wrong, with an error of nan",
        "- Broken on lora/lost: ImportError: no kernel for this GPU",
        "- Brittle on lora/lost: StopIteration",
    ):
        assert text in table


def test_only_the_rivals_that_are_asked_for_run(bench, contest, capsys):
    contest(first=None, second=scaling(2))
    _, rows = bench("lora", against=["second"])
    assert (list(rows[0]["rivals"]), rows[0]["failures"]) == (["Second"], {})
    assert "First is left out: it was not asked for" in capsys.readouterr().out


def test_a_wrong_result_of_ours_has_no_ratio(bench, contest, monkeypatch, tmp_path):
    names = contest(rival=scaling(2))
    monkeypatch.setitem(cases.BENCHMARKS, "won", partial(doubling, factor=3.0))
    assert bench("lora", against=names)[0] == 1
    assert "| 1 of 2 | 0.50x |" in (tmp_path / "results.md").read_text()


def test_runs_are_redrawn_as_one_with_losses_in_their_own_colour(bench, contest, tmp_path):
    names, files = contest(rival=scaling(2)), []
    for case in ("won", "lost"):
        bench("lora", "--match", case, against=names)
        files.append((tmp_path / "results.json").rename(tmp_path / f"{case}.json"))
    assert main(["--redraw", *map(str, [*files, files[0]]), "--out", str(tmp_path / "all")]) == 0
    assert (tmp_path / "all/results.png").read_bytes().startswith(b"\x89PNG")
    both = results.load([tmp_path / "all/results.json"])
    assert ([row.speedup for row in both.rows], len(both.commands)) == ([2.0, 0.5], 2)
    assert both.standings()[0].mean == pytest.approx(1)
    bars = chart.draw(both).axes[0].patches
    assert [(bar.get_x() + bar.get_width(), to_hex(bar.get_facecolor())) for bar in bars] == [
        (2.0, chart.WIN),
        (0.5, chart.LOSS),
    ]

    files[1].write_text(replace(both, device="another card").to_json())
    with pytest.raises(ValueError, match=r"must share a setting.*another card"):
        results.load(files)


def test_the_indexers_formulas_trace_whole_and_are_right(bench, monkeypatch):
    small = replace(indexer_cases.DEEPSEEK, hidden=128, rank=128, heads=2)
    monkeypatch.setattr(indexer_cases, "DEEPSEEK", small)
    workloads = {
        "prolog": indexer_cases.BENCHMARKS["prolog_t8"],
        "topk": partial(indexer_cases.BENCHMARKS["topk_decode_8x2_64k"].func, 2, 2, 2304),
    }
    monkeypatch.setattr(indexer_cases, "BENCHMARKS", workloads)
    quickly = partial(rivals.indexer.compiled, backend="aot_eager")
    monkeypatch.setattr(rivals.indexer, "compiled", quickly)
    _, rows = bench("indexer", "--backend", "torch", against=["compile"])
    assert [(list(row["rivals"]), row["failures"]) for row in rows] == [(["torch.compile"], {})] * 2


def test_the_fp8_prologs_formulas_are_right(bench, monkeypatch):
    small = replace(indexer_cases.DEEPSEEK, hidden=128, rank=256, heads=2)
    workloads = {
        engine: partial(indexer_cases.prolog_fp8_workload, engine, small, 8)
        for engine in ("sglang", "vllm")
    }
    monkeypatch.setattr(indexer_cases, "BENCHMARKS", workloads)
    _, rows = bench("indexer", "--backend", "torch")
    assert [row["failures"] for row in rows] == [{}] * 2
