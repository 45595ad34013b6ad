"""Check and time ops at their named cases, against the floor and plain PyTorch."""

import argparse
import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

import kernels
from kernels.workload import Benchmarks
from tilewright._runtime.dispatch import BACKENDS
from tools.bench import report
from tools.bench.floor import Floor
from tools.bench.measure import measure


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    if unknown := [op for op in args.ops if op not in _ops()]:
        parser.error(f"an op must be one of {', '.join(_ops())}, got {unknown[0]!r}")
    cases = {
        f"{op}/{name}": make
        for op in args.ops or _ops()
        for name, make in _benchmarks(op).items()
        if args.match in name
    }
    if not cases:
        parser.error(f"no case has {args.match!r} in its name; --list shows them")
    if args.list:
        print(*cases, sep="\n")
        return 0
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, and torch finds no GPU")
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--out must be a folder that can be made: {error}")

    device = torch.device(args.device)
    floor = Floor(device, args.bandwidth, args.tflops)
    setting = report.Setting.of(device, args.backend, floor)
    print(report.heading(setting), flush=True)
    rows = []
    for name, make in cases.items():
        try:
            rows.append(measure(name, make(device), device, args.backend, floor, args.rounds))
        except (ValueError, torch.OutOfMemoryError) as error:
            print(f"{name} did not run: {error}", file=sys.stderr)
        else:
            print(report.line(rows[-1]), flush=True)
    if args.out and rows:
        print("\nWrote", *report.write(args.out, setting, rows))
    return int(sum(row.right for row in rows) < len(cases))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("ops", nargs="*", help=f"any of {', '.join(_ops())}; default: all")
    add("--match", default="", help="only the cases with this in their name")
    add("--list", action="store_true", help="name the cases and stop")
    add("--backend", choices=BACKENDS, help="force one of our back ends")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=_positive(int), default=15, help="timings per median; default: 15")
    add("--bandwidth", type=_positive(float), help="the floor's GB/s; default: measured")
    add("--tflops", type=_positive(float), help="the floor's bf16 TFLOP/s; default: measured")
    add("--out", type=_as_typed, help="a folder for the table, the JSON and the chart")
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


def _benchmarks(op: str) -> Benchmarks:
    return getattr(importlib.import_module(f"kernels.{op}.cases"), "BENCHMARKS", {})
