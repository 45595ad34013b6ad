"""What the indexer's suites share."""

from functools import partial

import hypothesis
import pytest

import tilewright
from kernels.indexer import checks, fp8, reference
from kernels.indexer.reference import Written
from tests import harness
from tests.harness import settings
from tilewright.ops.indexer.topk.api import TOPK

on_topk_backends = pytest.mark.backends(*TOPK.backends)
# The tiles of CUDA and Ascend are of fixed sizes, and Ascend's simulator is slow.
at_any_size = pytest.mark.backends("triton", "torch")

TOKEN_INPUTS = ("x", "q_norm", "q_norm_scale", "cos", "sin", "slots")
FP8_TOKEN_INPUTS = ("x", "q_norm", "q_norm_scale", "positions", "slots")
CACHES = ("k_cache", "k_scale_cache")


def whole_sizes():
    return harness.ON_GPU or settings.full_grid


def skip_if_interpreted(backend, *, slow=True):
    if slow and backend == "triton" and not harness.ON_GPU:
        pytest.skip("too slow in Triton's interpreter")


def examples(backend, count):
    """Hypothesis settings. Triton compiles or interprets each example, so it gets a fifth."""
    few = backend == "triton" and not settings.full_grid
    return hypothesis.settings(max_examples=count // 5 if few else count)


def pack(w, backend):
    return tilewright.IndexerWeights.pack(*w, backend=backend)


def prolog_step(backend):
    def step(w, **inputs):
        return tilewright.indexer_prolog(**inputs, w=pack(w, backend), backend=backend)

    return step


def topk_step(backend):
    return partial(tilewright.indexer_topk, backend=backend)


def run_prolog(inputs, backend):
    """All that a call writes. The caches in `inputs` keep their contents."""
    after = harness.outcome(prolog_step(backend), inputs)
    return Written(*after["returned"], *(after[name] for name in CACHES))


def assert_prolog_right(inputs, backend):
    got = run_prolog(inputs, backend)
    checks.check_prolog(got, reference.indexer_prolog(**inputs), inputs["slots"])
    return got


def run_fp8(inputs, backend):
    after = harness.outcome(prolog_step(backend), inputs)
    q, q_scale, head_weights = after["returned"]
    assert q_scale is None
    return fp8.Written(q, head_weights, after["k_cache"])


def assert_fp8_right(inputs, backend, *, exact_sums=False):
    got = run_fp8(inputs, backend)
    on_tensor_cores = harness.ON_GPU and backend != "torch" and inputs["q_norm"].dtype == fp8.E4M3
    fp8.check_prolog(got, inputs, short_sums=on_tensor_cores and not exact_sums)
    return got


def assert_topk_exact(inputs, backend):
    """For inputs whose scores no order of summing would round."""
    got = topk_step(backend)(**inputs)
    harness.assert_same_bits(got, reference.indexer_topk(**inputs))
    return got


def some_tokens(inputs, tokens):
    names = FP8_TOKEN_INPUTS if "positions" in inputs else TOKEN_INPUTS
    return inputs | {name: inputs[name][tokens] for name in names if inputs[name] is not None}


def with_weights(inputs, **changes):
    return inputs | {"w": inputs["w"]._replace(**changes)}
