"""What the suites of the gated delta rule share.

On a GPU, cases have K = V = 128, which every back end serves. On a CPU, `make` shrinks them, as
Triton's interpreter takes a tenth of a second for each chunk, head and 32 columns of a state.
"""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

import tilewright
from kernels.gated_delta_rule import cases, reference
from kernels.gated_delta_rule.cases import PREFILL_TOLERANCE, ROUNDING_TOLERANCE, ROW_FACTOR
from tests import harness
from tests.harness.execution import copied

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
NAN, INF = float("nan"), float("inf")
PER_TOKEN = ("q", "k", "v", "g", "beta")
SPLIT = {"lengths": (70, 4500, 0, 3), "decay": 1e-3, "final": True}  # a GPU cuts the long sequence

_LONGEST_BY_TOKEN = 8 if harness.ON_GPU else 1000
_READ_BACKS = ("tolist", "item", "cpu", "nonzero", "__bool__", "__int__", "__index__", "__float__")

any_shape = pytest.mark.backends("torch", "triton", "ascend")
at_scale = pytest.mark.backends("cuda", "torch", "ascend", *(["triton"] if harness.ON_GPU else []))
either_op = pytest.mark.parametrize("decode", [False, True], ids=["prefill", "decode"])
both_ops = pytest.mark.parametrize("path", ["engine", "decode_engine"])
half_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16] if harness.ON_GPU else [BF16], ids=str)


def make(case, device, seed=0, **changes):
    """The inputs of a case, or of a path by its name."""
    case = replace(cases.PATHS[case] if isinstance(case, str) else case, **changes)
    if not harness.ON_GPU and case.key_dim == case.value_dim == 128:
        case = replace(case, key_dim=24, value_dim=16)
    return cases.make_inputs(case, device, seed)


def run(backend, /, **inputs):
    """Either op, as a step that returns the outputs and the final states or None."""
    result = cases.op_for(tilewright, inputs)(**inputs, backend=backend)
    return (result, None) if "state" in inputs else result


def step_on(backend):
    return partial(run, backend)


def planned(inputs):
    """The same call with a plan, which wins over the `cu_seqlens` that stays for the oracle."""
    if "cu_seqlens" not in inputs:
        return inputs
    bounds = inputs["cu_seqlens"]
    return inputs | {"plan": tilewright.GatedDeltaPlan.build(bounds.tolist(), bounds.device)}


def state_name(inputs):
    return "state" if "state" in inputs else "initial_state"


def some_tokens(inputs, tokens):
    """The same call on views of these tokens of each batch entry."""
    return inputs | {name: inputs[name][:, tokens] for name in PER_TOKEN}


def oracle(inputs):
    long = inputs["q"].shape[1] > _LONGEST_BY_TOKEN
    rule = reference.chunk_by_chunk if long else reference.token_by_token
    return reference.gated_delta_rule(**cases.for_reference(inputs), rule=rule)


def assert_close(got, expected, tolerance, axes=1):
    """In L2 norms: over the whole tensor, and over each row, which is the last `axes` axes.

    A row's error counts against its own norm, or the root mean square of all if that is larger.
    A row that should be all zeros must be so exactly.
    """
    __tracebackhide__ = True
    assert got.shape == expected.shape
    if got.numel() == 0:
        return
    errors, norms = (x.flatten(-axes).norm(dim=-1) for x in (got.double() - expected, expected))
    typical = norms.norm() / norms.count_nonzero().clamp_min(1).sqrt()
    bounds = ROW_FACTOR * tolerance * norms.maximum(typical) * (norms > 0)
    harness.assert_within(errors, torch.zeros_like(errors), bounds)
    error, norm = torch.stack([errors.norm(), norms.norm()]).tolist()
    assert error <= tolerance * norm, f"the error is {error / norm:.2e}, past {tolerance:.2e}"


def assert_right(before, after, o, final, expected=None):
    """The results are within their tolerances, and all else has kept its bits."""
    __tracebackhide__ = True
    right_o, right_final = expected or oracle(before)
    name, dtype = state_name(before), before["q"].dtype
    of_states = ROUNDING_TOLERANCE[FP32] if name == "state" else PREFILL_TOLERANCE[dtype]
    assert o.dtype == dtype
    assert_close(o, right_o, max(of_states, ROUNDING_TOLERANCE[dtype]))
    assert (final is not None) == before.get("output_final_state", False)
    if final is not None:
        assert final.dtype == FP32
        assert_close(final, right_final, of_states, axes=2)

    unchanged = before | ({"out": o} if "out" in before else {})
    if name == "state" or "state_indices" in before:
        pool = after[name]
        rows = before.get("state_indices", torch.arange(len(pool), device=pool.device)).long()
        live = ((rows >= 0) & (rows < len(pool))).nonzero()[:, 0]
        written, rounding = pool[rows[live]], ROUNDING_TOLERANCE[pool.dtype]
        assert_close(written, right_final[live], (of_states**2 + rounding**2) ** 0.5, axes=2)
        unchanged[name] = before[name].index_copy(0, rows[live], written)
        if final is not None:
            harness.assert_same_bits(written, final[live].to(pool.dtype))
    harness.assert_same_bits(after, unchanged)


def check(step, inputs):
    """Run `step` on `inputs` as they lie, and hold the outcome to the oracle."""
    __tracebackhide__ = True
    before = copied(inputs)
    o, final = step(**inputs)
    assert_right(before, inputs, o, final)
    return o, final


def check_guarded(step, inputs, layout="compact", **layouts):
    """`check`, with each tensor among markers."""
    __tracebackhide__ = True
    inputs = inputs | {"out": torch.full_like(inputs["v"], NAN)}
    written = ("out", "state", *(["initial_state"] if "state_indices" in inputs else []))
    with harness.among_guards(inputs, written, layout, **layouts) as placed:
        return check(step, placed)


def with_padding(inputs, sequence=-1, index=-1):
    """In a call with a pool, make one sequence padding. Its tokens and all unused rows hold NaN."""
    if "state_indices" not in inputs:
        return inputs
    indices, pool = inputs["state_indices"], inputs[state_name(inputs)]
    sequence %= len(indices)
    indices[sequence] = index
    pool[sorted(set(range(len(pool))) - set(indices.tolist()))] = NAN
    place = (sequence,)
    if "cu_seqlens" in inputs:
        place = (0, slice(*inputs["cu_seqlens"][sequence : sequence + 2].tolist()))
    for name in PER_TOKEN:
        inputs[name][place] = NAN
    return inputs


@contextmanager
def nothing_read_back_or_rebuilt():
    """Reading a tensor's values fails, even on a CPU, and so does deriving chunk indices."""
    with ExitStack() as stack:
        for owner, name in [*((torch.Tensor, x) for x in _READ_BACKS), (torch, "searchsorted")]:
            stack.enter_context(mock.patch.object(owner, name, side_effect=AssertionError(name)))
        yield
