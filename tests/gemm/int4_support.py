"""What the int4 suites share."""

import torch

import tilewright
from kernels.gemm import int4_cases
from kernels.gemm.int4_cases import PACKED
from tests import harness


def make_inputs(case, device, seed=0):
    """With the whole epilogue."""
    inputs = int4_cases.make_inputs(case, device, seed)
    bias = torch.linspace(-1, 1, case.n, device=device).sin().to(case.dtype)
    out = inputs["a"].new_full((case.m, case.n), torch.nan)
    return inputs | {"bias": bias, "activation": "silu", "out": out}


def pack(inputs):
    return tilewright.Int4Weights.pack(**{name: inputs[name] for name in PACKED})


def make_step(backend, inputs):
    packed = pack(inputs)

    def step(codes, scales, zeros, group_index, **arguments):
        return tilewright.gemm(b=packed, **arguments, backend=backend)

    return step


def assert_right(inputs, backend):
    __tracebackhide__ = True
    got = make_step(backend, inputs)(**inputs)
    harness.assert_within(got, *int4_cases.exact_and_bound(inputs, got.dtype))
    return got
