"""What the GEMM suites share."""

from functools import partial

import pytest

import tilewright
from kernels.gemm import bounds
from kernels.gemm.cases import make_inputs
from tests import harness
from tests.harness.execution import copied

kernels_only = pytest.mark.backends("cuda", "triton")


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
