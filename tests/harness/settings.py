"""What this run covers, and the product's switches."""

import os
import random
from unittest import mock

import pytest

from tilewright._runtime import modes

DEVICE = os.environ.get("TILEWRIGHT_TEST_DEVICE") or "cpu"
ON_GPU = DEVICE == "cuda"
BACKENDS = (
    os.environ.get("TILEWRIGHT_TEST_BACKENDS") or ("triton,cuda" if ON_GPU else "torch,triton")
).split(",")
full_grid = False

kernels_only = pytest.mark.backends("cuda", "triton")


def gpu_kernels(test):
    """Marks a test that needs a GPU, and runs on its two kinds of kernels."""
    return pytest.mark.gpu(kernels_only(test))


def cuda_kernels(test):
    return pytest.mark.gpu(pytest.mark.backends("cuda")(test))


def sample(grid, count):
    """The whole grid of tuples under --full-grid, and otherwise the same `count` in every run.

    Those that bring a new value to some axis come first.
    """
    grid = list(grid)
    if full_grid:
        return grid
    random.Random(0).shuffle(grid)
    seen, novel, rest = set(), [], []
    for case in grid:
        values = set(enumerate(case))
        (rest if values <= seen else novel).append(case)
        seen |= values
    return (novel + rest)[:count]


def batch_invariant(enabled=True):
    """A context like `set_batch_invariant(enabled)`."""
    return mock.patch.object(modes, "batch_invariant", enabled)


def check_indices(enabled=True):
    """A context like TILEWRIGHT_CHECK=1."""
    return mock.patch.object(modes, "check_indices", enabled)
