"""Show the device, which back ends serve each op or why not, and which engines are served."""

import importlib.metadata
import platform

import torch

import tilewright
from tilewright._cli import engines, samples
from tilewright._cli.device import describe, warn_of_compiling
from tilewright._runtime import modes, native_cache, native_toolchain
from tilewright._runtime.backend import Declined


def run(device: torch.device) -> int:
    facts = {
        "tilewright": tilewright.__version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": _triton_version(),
        "nvcc": _nvcc(),
        "cache": native_cache.directory(),
        "batch invariant": "on" if modes.batch_invariant else "off",
        "index checks": "on" if modes.check_indices else "off",
        "device": describe(device),
    }
    for name, fact in facts.items():
        print(f"{name:17}{fact}")
    warn_of_compiling(device)
    for make in samples.makers():
        sample = make(device, small=True)
        print(f"\n{sample.op.name}", flush=True)
        verdict = "yes, the default"
        for backend in sample.op.backends:
            if refusal := sample.not_preferred(backend) or sample.attempt(backend):
                print(f"  {backend:8}no: {refusal}")
            else:
                print(f"  {backend:8}{verdict}")
                verdict = "yes"
    print("\nengines", flush=True)
    for engine, verdict in engines.verdicts():
        print(f"  {engine:14}{verdict}", flush=True)
    return 0


def _triton_version() -> str:
    try:
        return importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _nvcc() -> str:
    try:
        return str(native_toolchain.find().nvcc)
    except Declined as reason:
        return f"cannot compile: {reason}"
