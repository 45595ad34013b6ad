"""vLLM's parameter grids, and decode batches, against the oracle. --full-grid runs them whole."""

import pytest

from kernels.lora import cases
from tests import harness
from tests.harness import settings
from tests.lora.support import assert_right, make_inputs

# The back ends of a case share one run of the oracle, which costs far more than they do. These
# shapes are beyond Triton's interpreter.
BACKENDS = [name for name in settings.BACKENDS if harness.ON_GPU or name != "triton"]
_MAX_CPU_ELEMENTS = 1 << 22


def _sample(grid, count):
    if not (harness.ON_GPU or settings.full_grid):
        grid = [case for case in grid if _elements(case) <= _MAX_CPU_ELEMENTS]
        count //= 5
    return harness.sample(grid, count)


def _elements(case):
    return (case.tokens + case.adapters * case.rank) * sum(case.widths)


@pytest.mark.skipif(not BACKENDS, reason="too large for Triton's interpreter")
@pytest.mark.parametrize(
    "case",
    _sample(cases.BATCH_GRID, 30) + _sample(cases.WIDTH_GRID, 30) + _sample(cases.DECODE_GRID, 20),
    ids=str,
)
def test_grid(case, device):
    assert_right(make_inputs(case, device), *BACKENDS, ops=("shrink", "expand", "apply"))
