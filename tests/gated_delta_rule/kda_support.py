"""What the suites of Kimi delta attention share. On a CPU, `make` shrinks heads of 128."""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gated_delta_rule import kda_cases, kda_reference
from kernels.gated_delta_rule.cases import for_reference
from tests import harness
from tests.gated_delta_rule.support import assert_right
from tests.harness.execution import copied

BACKENDS = ("cuda", "triton", "torch")


def make(path, device, seed=0, **changes):
    case = replace(kda_cases.PATHS[path], **changes)
    if not harness.ON_GPU and case.key_dim == case.value_dim == 128:
        case = replace(case, key_dim=24, value_dim=16)
    return kda_cases.make_inputs(case, device, seed)


def run(backend, /, **inputs):
    """Either op. It returns the outputs, and the final states or None."""
    if "state" in inputs:
        return tilewright.recurrent_kda(**inputs, backend=backend), None
    return tilewright.chunk_kda(**inputs, backend=backend)


def is_for_cuda(inputs):
    q, v = inputs["q"], inputs["v"]
    dtypes = (torch.bfloat16, torch.float16) if "state" in inputs else (torch.bfloat16,)
    return q.shape[3] == v.shape[3] == 128 and q.dtype in dtypes


def check(backend, inputs):
    """Run the op on `inputs` as they lie, and hold the outcome to the oracle."""
    __tracebackhide__ = True
    if backend == "cuda" and not is_for_cuda(inputs):
        pytest.skip("cuda leaves this call to triton")
    before = copied(inputs)
    o, final = run(backend, **inputs)
    assert_right(before, inputs, o, final, kda_reference.kda(**for_reference(before)))
    return o, final
