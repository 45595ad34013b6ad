"""What the suites of QK-norm + RoPE share.

On a GPU, each new mix of dtypes, pair style and head size costs a Triton compilation, so tests
start from the cases of `PATHS` where they can.
"""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.qknorm_rope import cases, reference
from kernels.qknorm_rope.cases import PATHS
from tests import harness
from tests.harness.execution import copied

BF16, FP16 = torch.bfloat16, torch.float16
NAN, INF = float("nan"), float("inf")
ROTATE, STORE, EVERYTHING = PATHS["qwen3"], PATHS["store_bf16"], PATHS["store_fp8_mrope"]
WRITTEN = ("q", "k", "k_cache", "v_cache")
READ = ("v", "q_weight", "k_weight", "cos_sin_cache", "positions", "slots")

at_scale = pytest.mark.backends("cuda", "torch", *(["triton"] if harness.ON_GPU else []))


def step_on(backend):
    def step(**inputs):
        cases.op_for(tilewright, inputs)(**inputs, backend=backend)

    return step


def assert_right(before, after):
    """Live heads are right up to fp32's doubt about a rounding, and all else is right by bits."""
    live, expected = cases.look_up(before)[0], dict(before)
    for name in "qk":
        got, (low, high) = after[name], cases.right_range(before, name)
        right = ((low <= got) & (got <= high)) | (low.isnan() & got.isnan())
        expected[name] = torch.where(live[:, None, None], got.where(right, low), before[name])
    for name in "kv" if "slots" in before else "":
        cache, scale = before[f"{name}_cache"], before[f"{name}_scale"]
        written = reference.write(cache, after[name], before["slots"], live, scale)
        expected[f"{name}_cache"] = written
    harness.assert_same_bits(after, expected)


def check(step, inputs):
    """Run `step` on `inputs` as they lie, and hold the outcome to the oracle."""
    before = copied(inputs)
    step(**inputs)
    assert_right(before, inputs)


def check_guarded(step, inputs, layout="compact"):
    with harness.among_guards(inputs, WRITTEN, layout) as placed:
        check(step, placed)


def of_size(case, values):
    """`case` with about this many values in q and k, and head counts that divide by nothing."""
    return replace(case, tokens=values // (18 * case.head_dim) + 3, q_heads=13, k_heads=5)
