"""What the GEMM suites share."""

from functools import partial

import pytest
import torch

import tilewright
from kernels.gemm import bounds
from kernels.gemm.cases import make_inputs
from tests import harness
from tests.harness.execution import copied
from tilewright.ops.gemm import block_scales
from tilewright.ops.gemm.calls import ACTIVATIONS, GemmCall
from tilewright.ops.gemm.cuda.problem import describe


def on_gpu(*values):
    """A parameter that is too large for the interpreter."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def make_step(backend):
    return partial(tilewright.gemm, backend=backend)


def result(inputs, backend):
    """The output of a call on copies of `inputs`."""
    return harness.outcome(make_step(backend), inputs)["returned"]


def assert_near_oracle(got, inputs):
    __tracebackhide__ = True
    expected = bounds.exact(inputs, got.dtype)
    harness.assert_within(got, expected, bounds.error_bound(inputs, got.dtype))


def assert_right(inputs, backend):
    """The call meets its bound. It runs on `inputs` themselves, so that views stay views."""
    __tracebackhide__ = True
    before = copied(inputs)
    assert_near_oracle(tilewright.gemm(**inputs, backend=backend), before)


def assert_case(case, backend, device, **changes):
    __tracebackhide__ = True
    assert_right(make_inputs(case, device) | changes, backend)


def cuda_problem(case):
    """A case as the CUDA back end sees it, with no memory behind it."""
    batch = () if case.batch is None else (case.batch,)

    def matrix(which, rows, columns, dtype):
        if case.layouts[which] == "r":
            return torch.empty(*batch, rows, columns, dtype=dtype, device="meta")
        return torch.empty(*batch, columns, rows, dtype=dtype, device="meta").mT

    shapes = (0, case.m, case.k), (1, case.k, case.n), (3, case.m, case.n)
    a, b, out = (matrix(*shape, dtype) for shape, dtype in zip(shapes, case.types, strict=True))
    scales = [None, None]
    if case.scales == "block":
        scales = [
            torch.empty(s, device="meta") for s in block_scales.shapes(case.m, case.n, case.k)
        ]
    c, bias = out if case.beta else None, out.new_empty(case.n) if case.bias else None
    options = 1.0, case.beta, ACTIVATIONS.index(case.activation), case.allow_tf32, None
    return describe(GemmCall(a, b, c, out, *scales, bias, *options))
