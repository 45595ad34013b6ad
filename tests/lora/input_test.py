"""Bad input is refused by name, before anything is written."""

import pytest
import torch

import tilewright
from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora

CASE = Case(4, 1, 3, 16, 32, (8, 24))
SHRINKS, EXPANDS = ("shrink", "apply"), ("expand", "apply")
ALL = ("shrink", "expand", "apply")


def last(change):
    return lambda weights: [*weights[:-1], change(weights[-1])]


# The ops, the argument, how it is spoilt, and the error with what its message says after the op.
FAULTS = [
    (SHRINKS, "x", lambda x: x[None], ValueError, r"x must be of shape .* got \[1, 4, 32\]"),
    (SHRINKS, "x", lambda x: x[:3], ValueError, "x must be 4 rows long, .* got 3"),
    (SHRINKS, "x", lambda x: x.double(), TypeError, "x must be .* got torch.float64"),
    (SHRINKS, "x", lambda x: x[:, :31], ValueError, r"a\[0\] must be of shape \[3, R, 31\]"),
    (SHRINKS, "a", lambda a: a[0], TypeError, "a must be a list or tuple .* got Tensor"),
    (SHRINKS, "a", lambda a: [], ValueError, "a must be at least one tensor"),
    (SHRINKS, "a", last(lambda a: None), TypeError, r"a\[1\] must be a tensor"),
    (SHRINKS, "a", last(lambda a: a[:2]), ValueError, r"a\[1\] must .* got \[2, 16, 32\]"),
    (SHRINKS, "a", last(lambda a: a[:, :8]), ValueError, r"a\[1\] must .* got \[3, 8, 32\]"),
    (SHRINKS, "a", last(lambda a: a.half()), TypeError, r"a\[1\] must be torch.bfloat16, got"),
    (SHRINKS, "a", last(lambda a: torch.stack([a, a], 1)), ValueError, r"a\[1\] must be of shape"),
    (SHRINKS, "a", lambda a: [a[0].repeat(1, 33, 1)] * 2, ValueError, "the rank .* 512, got 528"),
    (SHRINKS, "scale", lambda scale: "2", TypeError, "scale must be a float, got '2'"),
    (SHRINKS, "scale", lambda scale: None, TypeError, "scale must be a float, got None"),
    (SHRINKS, "scale", lambda scale: scale[:2], ValueError, r"scale must be of shape \[3\]"),
    (SHRINKS, "scale", lambda scale: scale.half(), TypeError, "scale must be torch.float32"),
    (EXPANDS, "b", last(lambda b: b[..., :8]), ValueError, r"b\[1\] must .* got \[3, 24, 8\]"),
    (EXPANDS, "b", last(lambda b: b.float()), TypeError, r"b\[1\] must .* got torch.float32"),
    (["apply"], "b", lambda b: b[:1], ValueError, "b must be 2 tensors, like a, got 1"),
    (EXPANDS, "y", lambda y: y[:3], ValueError, "y must be 4 rows long"),
    (EXPANDS, "y", lambda y: y[:, :39], ValueError, "y must be at least 40 columns .* got 39"),
    (["apply"], "y", lambda y: y.half(), TypeError, "y must be torch.bfloat16, got torch.float16"),
    (EXPANDS, "offset", lambda offset: -1, ValueError, "offset must be at least 0, got -1"),
    (EXPANDS, "offset", lambda offset: 17, ValueError, "y must be at least 49 columns"),
    (EXPANDS, "offset", float, TypeError, "offset must be an int, got 8.0"),
    (ALL[:2], "hidden", lambda hidden: hidden[:1], ValueError, r"hidden must be of shape \[2, 4,"),
    (ALL[:2], "hidden", lambda hidden: hidden.half(), TypeError, "hidden must .* torch.float16"),
    (ALL, "ranks", lambda ranks: ranks.long(), TypeError, "ranks must be torch.int32, got"),
    (ALL, "ranks", lambda ranks: ranks.T, ValueError, r"ranks must be of shape \[2, 3\]"),
]


@pytest.fixture
def inputs(device):
    return lora.mixed_inputs(CASE, device)


@pytest.fixture
def plan(inputs):
    plan = lora.make_plan(inputs)
    lora.update(plan, inputs["ids"])
    return plan


@pytest.mark.parametrize(
    ("ops", "name", "spoil", "error", "message"),
    FAULTS,
    ids=[f"{fault[1]}_{index}" for index, fault in enumerate(FAULTS)],
)
def test_a_bad_argument(ops, name, spoil, error, message, backend, inputs, plan):
    inputs[name] = spoil(inputs[name])
    for op in ops:

        def step(op=op, **inputs):
            lora.call(op, backend, plan, **inputs)

        harness.assert_refused(step, inputs, error, f"lora_{op}: {message}")


@pytest.mark.parametrize("op", ALL)
def test_a_bad_plan(op, backend, inputs, plan):
    with pytest.raises(TypeError, match=f"lora_{op}: plan must be a LoraPlan, got Tensor"):
        lora.call(op, backend, inputs["ids"], **inputs)
    with pytest.raises(ValueError, match=f"lora_{op}: . must be 0 rows long"):
        lora.call(op, backend, lora.make_plan(inputs), **inputs)


def test_accumulate_is_a_bool(backend, inputs, plan):
    with pytest.raises(TypeError, match="lora_expand: accumulate must be a bool, got 1"):
        tilewright.lora_expand(
            inputs["hidden"], inputs["b"], inputs["y"], plan, 0, 1, backend=backend
        )


@harness.kernels_only
@pytest.mark.parametrize("op", ALL)
def test_fp32_is_for_the_torch_back_end(op, backend, device):
    inputs = lora.mixed_inputs(CASE._replace(dtype=torch.float32), device)
    message = f"lora_{op}: the {backend} back end cannot serve this call: .*(float32|fp32)"
    harness.assert_refused(lora.make_step(op, backend, inputs), inputs, ValueError, message)
    lora.assert_right(inputs, None, ops=[op])


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ((-1, 4), ValueError, "max_loras must be from 0 to .* got -1"),
        ((2, -4), ValueError, "max_tokens must be from 0 to .* got -4"),
        ((2.0, 4), TypeError, "max_loras must be an int, got 2.0"),
    ],
)
def test_bad_sizes_of_a_plan(sizes, error, message, device):
    with pytest.raises(error, match=f"LoraPlan: {message}"):
        tilewright.LoraPlan(*sizes, device)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda ids: ids.tolist(), TypeError, "a tensor, got list"),
        (lambda ids: ids.short(), TypeError, "torch.int32 or torch.int64, got torch.int16"),
        (lambda ids: ids[None], ValueError, r"of shape \[T\], got \[1, 4\]"),
        (lambda ids: ids.repeat(2), ValueError, "no longer than .* 7, got 8"),
        (lambda ids: ids.to("meta"), ValueError, "on .*, like plan, got meta"),
        (lambda ids: ids[:2] * 0 + 3, ValueError, r"-1 or in \[0, 3\), got 3"),
        (lambda ids: ids[:2] * 0 - 2, ValueError, r"-1 or in \[0, 3\), got -2"),
    ],
    ids=["list", "int16", "matrix", "too_long", "device", "too_high", "too_low"],
)
def test_bad_ids_leave_the_plan_as_it_was(spoil, error, message, backend, inputs, plan):
    before = plan._table.clone()
    with harness.check_indices(), pytest.raises(error, match=f"token_lora_ids must be {message}"):
        plan.update(spoil(inputs["ids"]), backend=backend)
    harness.assert_same_bits(plan._table, before)
    assert plan._tokens == CASE.tokens
