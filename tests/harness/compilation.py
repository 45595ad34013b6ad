"""torch.compile, and Triton's compiler."""

import re
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import tilewright
from tests.harness.compare import assert_same_bits
from tests.harness.execution import copied, outcome
from tilewright._runtime.dispatch import Op


def assert_compiles_whole(step, *input_sets, compiler="aot_eager", dynamic=None):
    """Under torch.compile(fullgraph=True) the step gives its eager bits on each set of inputs."""
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=compiler, dynamic=dynamic)
    for inputs in input_sets:
        assert_same_bits(outcome(compiled, inputs), outcome(step, inputs))


def recorded_calls(step, inputs, only=None):
    """Each op that the step calls, with a copy of its arguments and its back end."""
    calls, run = [], Op.__call__

    def record(op, call, backend):
        if only in (None, op.name):
            calls.append((op, copied(call), backend))
        run(op, call, backend)

    with mock.patch.object(Op, "__call__", record):
        outcome(step, inputs)
    assert calls, "the step called no op"
    return calls


def assert_opcheck(step, inputs, only=None):
    """Every registered op that the step calls passes torch.library.opcheck on those arguments."""
    for op, call, backend in recorded_calls(step, inputs, only):
        registered = getattr(torch.ops.tilewright, op.name).default
        with mock.patch.object(torch, "allclose", _allclose_in_any_dtype):
            torch.library.opcheck(registered, op.in_schema_order(call, backend))


def _allclose_in_any_dtype(*tensors, allclose=torch.allclose, **options):
    """opcheck finds what an op wrote by `allclose`, which takes no fp8."""
    return allclose(*(x.float() if x.itemsize == 1 else x for x in tensors), **options)


@contextmanager
def compiles_nothing():
    """Fails if what runs inside is the first in this process to need some Triton variant."""
    import triton

    names = []
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: names.append(fn.name)
        yield
    assert names == []


def assert_warms_up(step, max_tokens):
    """After `warmup`, `step(tokens)` compiles nothing for any count up to `max_tokens`."""
    tilewright.warmup(step, max_tokens)
    with compiles_nothing():
        for tokens in range(1, max_tokens + 1):
            step(tokens)


@contextmanager
def compile_only(capability):
    """Make Triton launches compile for an NVIDIA GPU that need not be there, and run nothing.

    Yields a list that gains each launch's compiled kernel, with its `name`, `asm` and `metadata`.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    from tilewright._runtime import triton_support

    kernels, run = [], triton.JITFunction.run

    def compile_(function, *args, warmup, **kwargs):
        kernels.append(run(function, *args, warmup=True, **kwargs))
        return kernels[-1]

    absent_gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        mock.patch.object(triton.runtime.driver, "_active", absent_gpu),
        mock.patch.object(triton.JITFunction, "run", compile_),
        mock.patch.object(triton_support, "INTERPRETING", True),  # admits CPU tensors
    ):
        yield kernels


def registers_and_spills(kernel, folder):
    """Of each thread of a compiled Triton kernel. Spills are in bytes."""
    import triton

    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups()))
