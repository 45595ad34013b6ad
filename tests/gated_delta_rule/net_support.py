"""What the suites of the gated delta net share. As in `support.py`, a CPU gets smaller heads."""

import math
from dataclasses import replace

import torch

import tilewright
from kernels.gated_delta_rule import net_cases
from kernels.gated_delta_rule.cases import PREFILL_TOLERANCE, ROUNDING_TOLERANCE
from tests import harness
from tests.gated_delta_rule.support import NAN, assert_close
from tests.harness.execution import copied

CASES = net_cases.PATHS | net_cases.SHAPES
WRITTEN = ("out", "conv_state", "state", "draft_records")
TOKENS = ("qkv", "z", "g", "beta")


def make(case, device, seed=0, **changes):
    """The inputs of a case, or of a named one."""
    case = replace(CASES[case] if isinstance(case, str) else case, **changes)
    if not harness.ON_GPU and case.key_dim == case.value_dim == 128:
        case = replace(case, key_dim=24, value_dim=16)
    return net_cases.make_inputs(case, device, seed)


def run(backend, /, **inputs):
    return net_cases.op_for(tilewright, inputs)(**inputs, backend=backend)


def some_tokens(inputs, tokens):
    return inputs | {name: inputs[name][tokens] for name in TOKENS}


def check(backend, inputs, *, outputs=True):
    """Run the op on `inputs` as they lie, and hold the outcome to the oracle."""
    __tracebackhide__ = True
    before = copied(inputs)
    o = run(backend, **inputs)
    assert o.dtype == inputs["qkv"].dtype
    assert_right(before, inputs, o, outputs=outputs)
    return o


def assert_right(before, inputs, o, *, outputs=True):
    """All that the oracle leaves alone must keep its bits."""
    __tracebackhide__ = True
    right = net_cases.expected(before)
    of_states = ROUNDING_TOLERANCE[inputs["state"].dtype]
    if net_cases.is_prefill(inputs):
        of_outputs = PREFILL_TOLERANCE[o.dtype]
        of_states = math.hypot(of_states, of_outputs)
    else:  # a draft continues from a rounded state, of which a few values may round the other way
        of_outputs = max(ROUNDING_TOLERANCE[o.dtype], of_states / 4)
    if outputs:
        assert_close(o, right.o, of_outputs)

    kept = right.state.isclose(before["state"].double(), 0, 0, equal_nan=True).flatten(1).all(1)
    assert_close(inputs["state"][~kept], right.state[~kept], of_states, axes=2)
    before["state"][~kept] = inputs["state"][~kept]
    written = {"conv_state": right.conv_state} | ({"out": o} if "out" in inputs else {})
    if "draft_records" in inputs:
        accept_new_records(before, inputs, served=(~kept).nonzero()[:, 0].tolist())
    harness.assert_same_bits(inputs, before | written)


def accept_new_records(before, inputs, served):
    """Only a later step can tell whether they are right."""
    lengths = before["cu_seqlens"].clamp(0, len(before["qkv"])).diff().tolist()
    for row, length in zip(before["state_indices"].tolist(), lengths, strict=True):
        if row in served and length > 1:
            before["draft_records"][row, : length - 1] = inputs["draft_records"][row, : length - 1]


def check_guarded(backend, inputs, **options):
    """`check`, with each tensor among markers."""
    __tracebackhide__ = True
    inputs = inputs | {"out": torch.full_like(inputs["z"], NAN)}
    with harness.among_guards(inputs, WRITTEN) as placed:
        return check(backend, placed, **options)
