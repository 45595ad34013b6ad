"""Check and time ops at their named cases, against the floor, plain PyTorch and other libraries."""

import argparse
import importlib
import math
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import kernels
import tilewright
from kernels.workload import Benchmarks
from tilewright._runtime import modes
from tilewright._runtime.backend import BACKENDS
from tools.bench import report, rivals
from tools.bench.floor import Floor
from tools.bench.measure import Options, measure
from tools.bench.results import Results, load

_ROUNDS, _ROUNDS_IN_A_SWEEP = 15, 5
_SECONDS_BETWEEN_SAVES_OF_A_SWEEP = 2  # to save all its rows takes longer than to time one


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser()
    args = parser.parse_args(argv)
    if unknown := [op for op in args.ops if op not in _ops()]:
        parser.error(f"an op must be one of {', '.join(_ops())}, got {unknown[0]!r}")
    cases = {
        f"{op}/{name}": make
        for op in args.ops or _ops()
        for name, make in _benchmarks(op, args.sweep).items()
        if any(text in name for text in args.match) and not any(text in name for text in args.skip)
    }
    if not cases:
        texts = " or ".join(map(repr, args.match))
        parser.error(f"no case has {texts} in its name and is not skipped; see --list")
    if args.list:
        print(*cases, sep="\n")
        return 0
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--out must be a folder that can be made: {error}")

    if args.redraw:
        try:
            results = load(args.redraw)
        except ValueError as error:
            parser.error(str(error))
        print(report.markdown(results))
    elif args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and torch finds no GPU")
    elif args.invariant and modes.batch_invariant:
        parser.error("--invariant compares the two modes, so unset TILEWRIGHT_BATCH_INVARIANT")
    else:
        results = _run(cases, args, f"{parser.prog} {shlex.join(argv)}".strip())
    if args.out and results.rows:
        written = report.write(args.out, results)
        print("Wrote", *written)
        if not results.sweep and args.out / report.CHART not in written:
            print("There is no chart: it needs matplotlib, and a rival's time.")
    wanted = len(results.rows if args.redraw else cases)
    return int(sum(row.right for row in results.rows) < wanted)


def _run(cases: Benchmarks, args: argparse.Namespace, command: str) -> Results:
    device = torch.device(args.device)
    floor = Floor(device, args.bandwidth, args.tflops)
    present, left_out = _roll_call(cases, args.rivals, device)
    results = Results(
        device="the CPU" if device.type == "cpu" else torch.cuda.get_device_name(device),
        backend=args.backend or "default",
        batch_invariant=modes.batch_invariant,
        bandwidth_gb_s=floor.bandwidth,
        bf16_tflops=floor.tflops,
        commands=[command],
        versions={"tilewright": tilewright.__version__} | rivals.versions(present),
        left_out=left_out,
        sweep=args.sweep,
        rows=[],
    )
    options = Options(
        device=device,
        backend=args.backend,
        floor=floor,
        rounds=args.rounds or (_ROUNDS_IN_A_SWEEP if args.sweep else _ROUNDS),
        plain=args.plain and not args.sweep,
        rivals=present,
        invariant=args.invariant,
        sweep=args.sweep,
    )
    shown = report.columns(plain=options.plain, invariant=args.invariant, sweep=args.sweep)
    print(report.heading(results, shown), flush=True)
    next_save = -math.inf
    for name, make in cases.items():
        try:
            results.rows.append(measure(name, make(device), options))
        except (ValueError, torch.OutOfMemoryError) as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
            continue
        print(report.line(results.rows[-1], shown), flush=True)
        if args.out and time.monotonic() >= next_save:
            report.save_progress(args.out, results)
            if args.sweep:
                next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES_OF_A_SWEEP
    print(report.ending(results), flush=True)
    return results


def _roll_call(
    cases: Benchmarks, asked: Sequence[str] | None, device: torch.device
) -> tuple[list[str], dict[str, str]]:
    """Of these cases' rivals, the names of those that take part, and why each other does not."""
    present, left_out = [], {}
    for name, library in rivals.LIBRARIES.items():
        if not any(rivals.entrants(case, [name]) for case in cases):
            continue
        if asked is None and device.type == "cpu":
            left_out[library.title] = "there is no GPU in this run"
        elif asked is not None and name not in asked:
            left_out[library.title] = "it was not asked for"
        elif not library.installed():
            left_out[library.title] = f"{library.distribution} is not installed"
        else:
            present.append(name)
    return present, left_out


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help=f"any of {', '.join(_ops())}; default: all")
    add("--sweep", action="store_true", help="take the ops' sweeps in place of their named cases")
    add("--invariant", action="store_true", help="time ours in batch-invariant mode too")
    add(
        "--match", nargs="+", default=[""], metavar="TEXT", help="only cases with one in their name"
    )
    add("--skip", nargs="+", default=[], metavar="TEXT", help="no case with this in its name")
    add("--list", action="store_true", help="name the cases and stop")
    add("--rivals", nargs="*", choices=rivals.LIBRARIES, help="default: all that are installed")
    add("--no-plain", dest="plain", action="store_false", help="leave out plain PyTorch")
    add("--backend", choices=BACKENDS, help="force one of our back ends")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=_positive(int), help="timings per median; default: 15, or 5 in a sweep")
    add("--bandwidth", type=_positive(float), help="the floor's GB/s; default: measured")
    add("--tflops", type=_positive(float), help="the floor's bf16 TFLOP/s; default: measured")
    add("--out", type=_as_typed, help="a folder for the table, the JSON and the chart")
    add("--redraw", nargs="+", type=_as_typed, metavar="JSON", help="report these runs as one")
    return parser


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, got {text}")
        return kind(text)

    return number


def _as_typed(path: str) -> Path:
    """`bazel run` starts a program far from where the user is."""
    return Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), path)


def _ops() -> list[str]:
    files = (file for root in kernels.__path__ for file in Path(root).glob("*/cases.py"))
    return sorted({file.parent.name for file in files})


def _benchmarks(op: str, sweep: bool) -> Benchmarks:
    pattern, table = ("sweep.py", "SWEEP") if sweep else ("*cases.py", "BENCHMARKS")
    files = {file.stem for root in kernels.__path__ for file in Path(root, op).glob(pattern)}
    modules = (importlib.import_module(f"kernels.{op}.{file}") for file in sorted(files))
    return {name: case for module in modules for name, case in getattr(module, table, {}).items()}
