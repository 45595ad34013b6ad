"""Sweeps and the cost of batch-invariant mode: their cases and their summaries are right."""

import json
from collections import Counter
from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from kernels import models
from kernels.lora import cases as lora_cases
from kernels.lora import sweep as lora_sweep
from kernels.workload import Workload, point, series_and_count
from tilewright._runtime import modes
from tools.bench import measure, results, rivals, timing
from tools.bench.main import main

POINTS = {"gated_delta_rule": 146, "gemm": 599, "indexer": 50, "lora": 681, "qknorm_rope": 125}
CPU, GPU = torch.device("cpu"), torch.device("cuda")
TINY = models.Model(hidden=16, q_heads=2, kv_heads=1, intermediate=24, head_dim=8)


def sweep_of(op):
    return import_module(f"kernels.{op}.sweep").SWEEP


@pytest.fixture
def bench(tmp_path, only_lora_apply):
    """Runs the command, and returns its exit status, its rows and its report."""

    def run(*arguments, device=CPU, against=()):
        common = ["--device", device.type, "--out", str(tmp_path), "--rivals", *against]
        status = main([*arguments, "--bandwidth", "1000", "--tflops", "100", *common])
        rows = results.load([tmp_path / "results.json"]).rows
        return status, rows, (tmp_path / "results.md").read_text()

    return run


# The cases


def test_every_point_is_listed_and_every_contest_is_swept(capsys):
    assert main(["--sweep", "--list"]) == 0
    names = capsys.readouterr().out.split()
    assert Counter(name.partition("/")[0] for name in names) == POINTS
    assert all(point(*series_and_count(name)) == name for name in names)
    swept = {contest.op for name in names if (contest := rivals.contest_of(name))}
    assert swept == {contest.op for contest in rivals.CONTESTS}


@pytest.mark.parametrize(
    ("text", "count"),
    [("dsv3", 72), ("zipf", 114), ("llama3_70b_tp4_r16_even8/", 9), ("kda_ int4_", 92)],
)
def test_a_match_picks_a_model_a_scenario_a_series_or_some_ops(text, count, capsys):
    main(["--sweep", "--list", "--match", *text.split()])
    assert len(capsys.readouterr().out.split()) == count


@pytest.mark.parametrize("op", POINTS)
def test_making_a_point_allocates_nothing_large(op):
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        workloads = [make(CPU) for make in sweep_of(op).values()]
    events = profiler.profiler.kineto_results.events()
    assert max((event.nbytes() for event in events), default=0) <= 32 << 20  # a router's logits
    assert all(one.bytes_moved > 0 for one in workloads)


@pytest.mark.parametrize(
    ("op", "series"),
    [
        *(("lora", f"qwen3_0.6b_r16_{one}") for one in lora_sweep.BATCHES if one != "mixed_ranks"),
        ("lora", "qwen3_0.6b_r64_mixed_ranks"),
        ("lora", "linear_qwen3_0.6b_r16_even8"),
        ("gemm", "bf16_qwen3_0.6b_o"),
        ("gemm", "fp8_qwen3_0.6b_down"),
        ("gemm", "scaled_fp8_llama3_70b_tp8_o"),
        ("gemm", "block_fp8_dsv3_tp8_shared_down"),
        ("gemm", "int4_sym_llama3_70b_tp8_o"),
        ("gemm", "quantize_dsv3_tp8_shared_down"),
        ("qknorm_rope", "llama3_70b_tp8"),
        ("qknorm_rope", "store_llama3_70b_tp8"),
        ("qknorm_rope", "qwen3.5"),
        ("gated_delta_rule", "prefill_qwen3.5_k2_v8"),
        ("gated_delta_rule", "decode_qwen3.5_k2_v8"),
        ("gated_delta_rule", "net_prefill_qwen3.5_k2_v4"),
        ("gated_delta_rule", "net_step_qwen3.5_k2_v4"),
        ("gated_delta_rule", "kda_prefill_kimi48b_tp8_unbounded"),
        ("gated_delta_rule", "kda_decode_kimi_k3_tp8"),
        ("indexer", "prolog_glm5"),
        ("indexer", "prolog_fp8_vllm_glm5"),
        ("indexer", "topk_fp8_decode_glm5_8k"),
        ("indexer", "topk_prefill_glm5_40k"),
        ("indexer", "topk_decode_glm5_8k"),
    ],
)
def test_the_smallest_points_are_right(op, series, bench, device, monkeypatch):
    points = {name: sweep_of(op)[name] for name in sweep_of(op) if name.startswith(f"{series}/")}
    smallest = dict(list(points.items())[:2])
    monkeypatch.setattr(f"kernels.{op}.sweep.SWEEP", smallest)
    backend = ["--backend", "torch"] if device.type == "cpu" else []
    status, rows, _ = bench(op, "--sweep", "--invariant", "--rounds", "1", *backend, device=device)
    assert (status, [row.checked for row in rows]) == (0, [True, True])
    assert {row.invariant.in_graph for row in rows} == {device.type == "cuda"}

    workload = list(smallest.values())[-1](device)  # some rivals are made of the plain form
    inputs = workload.inputs()
    expected = workload.expected(inputs)
    assert workload.error(workload.plain(inputs)(), expected) <= 4 * workload.tolerance


def test_the_batches_are_what_their_names_say():
    batches = {name: make(1280) for name, make in lora_sweep.BATCHES.items()}
    counts = {name: Counter(batch.ids.tolist()) for name, batch in batches.items()}
    assert counts["even8"] == dict.fromkeys(range(8), 160)
    assert counts["even128"] == dict.fromkeys(range(128), 10)
    assert counts["mostly_base"] == {-1: 1152} | dict.fromkeys(range(8), 16)
    assert (list(counts["2of128"].values()), batches["2of128"].slots) == ([640, 640], 128)
    assert counts["zipf"][0] / 1280 == pytest.approx(0.32, abs=0.04)
    assert Counter(batches["mixed_ranks"].ranks) == dict.fromkeys((64, 32, 16, 8), 8)
    singles, requests = batches["decode_prefill"].ids.split([64, 1216])
    assert len(singles.unique()) > 16 and requests.tolist() == [0] * 608 + [1] * 608


def test_only_the_adapters_ranks_and_tokens_in_use_count_towards_the_floor():
    batch = lora_cases.Batch(torch.tensor([0, -1, 2, 2]), 3, prefill=False, ranks=(8, 4, 2))
    workload = lora_cases.workload(TINY, 8, batch, CPU)
    weights, read, written = 232, 72, 112
    assert workload.flops == 2 * (8 + 2 + 2) * weights
    assert workload.bytes_moved == 2 * ((8 + 2) * weights + 3 * (read + 2 * written))
    made = workload.inputs().projections
    tensors = [x for one in made for x in (one["x"], one["y"], *one["a"], *one["b"])]
    assert workload.bytes_held == sum(x.nbytes for x in tensors)


def test_sglang_gets_each_slots_true_rows_side_by_side():
    batch = lora_cases.Batch(torch.arange(3), 3, prefill=False, ranks=(8, 4, 2))
    layer = lora_cases.workload(TINY, 8, batch, CPU).inputs()
    a = layer.projections[0]["a"]
    for slot, rows in enumerate(rivals.lora.packed(a, layer.ranks)):
        rank = batch.ranks[slot]
        assert torch.equal(rows[: 3 * rank], torch.cat([part[slot, :rank] for part in a]))
        assert rows[: 3 * rank].any(1).all() and not rows[3 * rank :].any()


def test_the_inputs_of_every_point_fit_a_gpu():
    options = partial(measure.Options, backend=None, floor=None, rounds=1, plain=False, rivals=[])
    on_gpu = options(device=GPU, invariant=False, sweep=True)
    workloads = [make(CPU) for op in POINTS for make in sweep_of(op).values()]
    sets = [measure._sets(one, 1.0, on_gpu) for one in workloads]
    assert (min(sets), max(sets)) == (1, 8)
    held = [
        n * max(one.bytes_held, one.bytes_moved) for n, one in zip(sets, workloads, strict=True)
    ]
    assert max(held) < 18e9


# The summaries


@pytest.fixture
def stand_in(monkeypatch):
    """Makes cases whose steps advance a clock: by one time for ours, and by another for a rival."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])

    def scale(x, us, factor=2):
        now[0] += us / 1e6
        return x.mul_(factor)

    def rival(sets):
        return [partial(scale, x, us) for x, us in sets]

    def case(ours, theirs=1e3, invariant=None, factor=2, invariant_factor=2, **fields):
        def step(x):
            if modes.batch_invariant:
                return scale(x, invariant, invariant_factor)
            return scale(x, ours, factor)

        workload = Workload(
            bytes_moved=64,
            flops=8,
            inputs=lambda: (torch.randn(8), theirs),
            ours=lambda tilewright, inputs, backend: partial(step, inputs[0]),
            plain=None,
            expected=lambda inputs: inputs[0] * 2,
            tolerance=1e-6,
        )
        return lambda device: replace(workload, **fields)

    monkeypatch.setattr(rivals, "LIBRARIES", {"rival": rivals.Library("Rival", "json", "none")})
    monkeypatch.setattr(rivals, "CONTESTS", [rivals.Contest("Doubling", "lora/", {"rival": rival})])
    return case


def notes(report):
    return [line for line in report.splitlines() if line.startswith("- ")]


def test_a_sweep_ends_with_each_ops_mean_slow_points_and_cliffs(
    bench, stand_in, monkeypatch, tmp_path, capsys
):
    lora = {
        "a/t1": stand_in(104, 832),  # longer than t100, but by too little
        "a/t9": stand_in(150, 75),  # longer than both larger counts
        "a/t10": stand_in(106, 96.46),
        "a/t100": stand_in(100, 89),
        "b/t200": stand_in(10, 20),  # of another series
    }
    monkeypatch.setattr(lora_sweep, "SWEEP", lora)
    monkeypatch.setattr("kernels.gemm.sweep.SWEEP", {"a/t1": stand_in(9), "a/t2": stand_in(6)})
    status, rows, report = bench("lora", "gemm", "--sweep", against=["rival"])
    assert (status, len(rows)) == (0, 7)
    assert "| Doubling | Rival | 5 | 1.45x | 0.50x, a/t9 |" in report
    assert "| Doubling | 5 | 0 | 2 | 2 |\n| gemm | 2 | 0 | 0 | 1 |" in report
    assert notes(report) == [
        "- Slow: lora/a/t9 is at 0.50x Rival.",
        "- Slow: lora/a/t100 is at 0.89x Rival.",
        "- Cliff: lora/a/t9 takes 50% longer than t100.",
        "- Cliff: lora/a/t10 takes 6% longer than t100.",
        "- Cliff: gemm/a/t1 takes 50% longer than t2.",
    ]
    assert report in capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} == {"results.md", "results.json"}
    assert main(["--redraw", str(tmp_path / "results.json")]) == 0
    assert report in capsys.readouterr().out


def test_a_wrong_point_fails_the_sweep_and_makes_no_cliff(bench, stand_in, monkeypatch):
    monkeypatch.setattr(lora_sweep, "SWEEP", {"a/t1": stand_in(9), "a/t2": stand_in(1, factor=3)})
    status, rows, report = bench("lora", "--sweep", against=["rival"])
    assert (status, [row.right for row in rows], notes(report)) == (1, [True, False], [])


@pytest.mark.parametrize("size", ["bytes_moved", "bytes_held"])
def test_a_large_case_goes_unchecked_in_a_sweep_alone(size, bench, stand_in, monkeypatch):
    large = {"a/t1": stand_in(10, 20, factor=3, **{size: 1e9})}
    monkeypatch.setattr(lora_sweep, "SWEEP", large)
    monkeypatch.setattr(lora_cases, "BENCHMARKS", large)
    status, (row,), report = bench("lora", "--sweep", against=["rival"])
    assert (status, row.checked, row.ours.error, row.speedup) == (0, False, None, pytest.approx(2))
    assert " skipped |" in report and "| Doubling | 1 | 1 | 0 | 0 |" in report
    assert bench("lora", "--no-plain")[0] == 1


@pytest.mark.parametrize(("flag", "rounds"), [("--sweep", 5), ("--no-plain", 15)])
def test_invariant_mode_is_timed_in_the_same_turns(flag, rounds, bench, stand_in, monkeypatch):
    turns = []

    def time_runs(runs, device, rounds):
        turns.append((len(runs), rounds))
        return timing.time_runs(runs, device, rounds)

    workloads = {"a/t1": stand_in(10, 30, invariant=11), "a/t2": stand_in(20, 60, invariant=88)}
    monkeypatch.setattr(lora_sweep, "SWEEP", workloads)
    monkeypatch.setattr(lora_cases, "BENCHMARKS", workloads)
    monkeypatch.setattr(measure, "time_runs", time_runs)
    status, rows, report = bench("lora", flag, "--invariant", against=["rival"])
    assert (status, turns, modes.batch_invariant) == (0, [(3, rounds)] * 2, False)
    assert [row.invariant_cost for row in rows] == pytest.approx([1.1, 4.4])
    assert [row.speedup for row in rows] == pytest.approx([3, 3])
    assert "11.0* |    1.10x |" in report and "| Doubling | 2 | 2.20x | 4.40x, a/t2 |" in report


def test_a_result_that_is_wrong_in_invariant_mode_fails_the_run(bench, stand_in, monkeypatch):
    monkeypatch.setattr(lora_sweep, "SWEEP", {"a/t1": stand_in(1, invariant=1, invariant_factor=3)})
    status, (row,), report = bench("lora", "--sweep", "--invariant")
    assert (status, row.invariant_cost) == (1, None)
    assert "5.0e-01 |    WRONG" in report


def test_invariant_mode_is_not_compared_with_itself(monkeypatch, capsys):
    monkeypatch.setattr(modes, "batch_invariant", True)
    with pytest.raises(SystemExit, match="2"):
        main(["--invariant"])
    assert "unset TILEWRIGHT_BATCH_INVARIANT" in capsys.readouterr().err


def test_older_results_load_and_join_no_sweep(bench, stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(lora_sweep, "SWEEP", {"a/t1": stand_in(10)})
    _, rows, _ = bench("lora", "--sweep")
    fields = json.loads((tmp_path / "results.json").read_text())
    del fields["sweep"], fields["rows"][0]["checked"], fields["rows"][0]["invariant"]
    (named := tmp_path / "named.json").write_text(json.dumps(fields))
    assert (results.load([named]).sweep, results.load([named]).rows) == (False, rows)
    with pytest.raises(ValueError, match=r"must share a setting.*in a sweep"):
        results.load([named, tmp_path / "results.json"])
