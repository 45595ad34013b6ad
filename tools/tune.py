"""Time the prebuilt GEMM kernels on this GPU, and record where they beat the built-in rule."""

import argparse
import itertools
import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from kernels.gemm.cases import BF16, E4M3, FP16, INT8, Case, make_inputs
from kernels.models import LLAMA_3_8B
from tilewright._runtime.backend import Declined
from tilewright.ops.gemm.calls import GemmCall
from tilewright.ops.gemm.cuda import launch as cuda
from tilewright.ops.gemm.cuda import library, tuning
from tilewright.ops.gemm.cuda.candidates import Choice
from tilewright.ops.gemm.cuda.gpu import Gpu
from tilewright.ops.gemm.cuda.problem import describe
from tilewright.ops.gemm.cuda.shortlist import LENGTH, shortlist
from tools.bench.timing import time_in_turn

_TYPES = {"bf16": BF16, "fp16": FP16, "fp8": E4M3, "int8": INT8}
_ROWS = [16, 32, 48, 64, 96, 128, 192, 256, 384, 512]
_WEIGHTS = [(sum(widths), k) for k, widths in LLAMA_3_8B.projections.values()]  # N and K

_MIN_GAIN = 1.03  # smaller ones are noise
_COLD_BYTES = 200e6  # of weights in a graph, so that none is still in the L2


def time_choices(case: Case, device: torch.device, rounds: int) -> dict[str, float]:
    """The microseconds of each contender, by its label. The model's own choice comes first."""
    copies = min(32, max(4, math.ceil(_COLD_BYTES / (case.n * case.k * case.a.itemsize))))
    calls = [_call(case, device, seed) for seed in range(copies)]
    gpu = Gpu.of(device)
    estimate = partial(tuning.nanoseconds, gpu=gpu)
    choices = sorted(shortlist(describe(calls[0]), gpu), key=estimate)[:LENGTH]

    def steps(choice: Choice) -> list[partial[None]]:
        launch = cuda.bind(calls[0], choice)
        return [partial(launch, call) for call in calls]

    timings = time_in_turn([steps(choice) for choice in choices], device, rounds)
    return {c.label: timing.microseconds for c, timing in zip(choices, timings, strict=True)}


def _call(case: Case, device: torch.device, seed: int = 0) -> GemmCall:
    x = make_inputs(case, device, seed)
    return GemmCall(x["a"], x["b"], None, x["out"], None, None, None, 1.0, 0.0, 0, False, None)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.tune", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=_TYPES, default=list(_TYPES))
    parser.add_argument("--rows", nargs="+", type=int, default=_ROWS, metavar="M")
    parser.add_argument("--weights", nargs="+", type=_pair, default=_WEIGHTS)
    parser.add_argument("--rounds", type=int, default=11, help="timings per median")
    parser.add_argument("--table", type=Path, default=tuning.TABLE.resolve())
    args = parser.parse_args(argv)
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("it needs a Hopper GPU")
    if min(args.rounds, *args.rows) < 1:
        parser.error("--rounds and --rows must be positive")
    try:
        library.build_prebuilt(verbose=True)
    except Declined as reason:
        parser.error(str(reason))

    device = torch.device("cuda", torch.cuda.current_device())
    table = json.loads(args.table.read_text()) if args.table.exists() else {}
    entries = table.setdefault(torch.cuda.get_device_name(), {})
    for name, (n, k), m in itertools.product(args.types, args.weights, args.rows):
        case = Case(m, n, k, _TYPES[name])
        times = time_choices(case, device, args.rounds)
        key = tuning.key_of(describe(_call(case, device)))
        rule, winner = next(iter(times)), min(times, key=times.__getitem__)
        print(f"{key:26} rule {times[rule]:7.1f} us, best {times[winner]:7.1f} us: {winner}")
        entries.pop(key, None)
        if times[rule] > _MIN_GAIN * times[winner]:
            entries[key] = winner
        _save(table, args.table)
    print("Wrote", args.table)


def _save(table: dict[str, dict[str, str]], path: Path) -> None:
    """After each problem and by a rename, so that a run may be stopped at any time."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
    draft.replace(path)


def _pair(text: str) -> tuple[int, int]:
    n, _, k = text.partition("x")
    if not (n.isdigit() and k.isdigit() and int(n) and int(k) and int(k) % 16 == 0):
        raise argparse.ArgumentTypeError(f"must be NxK, with K a multiple of 16, got {text}")
    return int(n), int(k)


if __name__ == "__main__":
    main()
