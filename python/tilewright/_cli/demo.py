"""Run, check and time each op at a real model's shapes, on every back end that serves it."""

import statistics
import sys
import time

import torch

from tilewright._cli import samples
from tilewright._cli.device import describe, warn_of_compiling

_ROW = "{:28}{:56}{:10}{:>12}{:>10}  {}"
_BURSTS = 5


def run(device: torch.device) -> int:
    on_cpu = device.type == "cpu"
    print(f"Running on {describe(device)}" + (", with small batches." if on_cpu else "."))
    warn_of_compiling(device)
    print("\n" + _ROW.format("op", "shapes", "back end", "time (us)", "error", "check"))
    wrong = 0
    for make in samples.makers():
        for backend in make(device, small=True).op.backends:
            torch.manual_seed(0)
            sample = make(device, small=on_cpu)
            if sample.attempt(backend):
                continue
            error = sample.error()
            right = error <= sample.tolerance
            wrong += not right
            figures = f"{_microseconds(sample, backend, device):,.1f}", f"{error:.1e}"
            row = sample.op.name, sample.shapes, backend, *figures, "ok" if right else "WRONG"
            print(_ROW.format(*row), flush=True)
    print("\nTimes include Python. Errors are relative to the plain formula in fp32.")
    print("`python -m tilewright info` says why a back end is missing.")
    if wrong:
        print(f"Wrong results: {wrong}", file=sys.stderr)
    return int(wrong > 0)


def _microseconds(sample: samples.Sample, backend: str, device: torch.device) -> float:
    calls = 1 if device.type == "cpu" else 20
    synchronize, times = torch.get_device_module(device).synchronize, []
    for _ in range(_BURSTS):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            sample.call(backend=backend)
        synchronize(device)
        times.append((time.perf_counter() - start) / calls)
    return 1e6 * statistics.median(times)
