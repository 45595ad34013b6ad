"""`rms_norm` is near the oracle, and keeps the rules of every op."""

# ruff: noqa: RUF012

import pytest
import torch

import tilewright
from kernels.qknorm_rope.cases import FP32_SLACK
from kernels.qknorm_rope.norm_cases import Case, exact, make_inputs, total
from tests import harness
from tests.harness.contract import LONG, Contract
from tests.harness.execution import copied
from tests.qknorm_rope.support import BF16, FP16, NAN, at_scale

WRITTEN = ("residual", "out")


def check(backend, inputs):
    __tracebackhide__ = True
    expected, residual, number = exact(inputs), total(inputs), torch.finfo(inputs["x"].dtype)
    bound = (number.eps / 2 + FP32_SLACK) * expected.abs().clamp_min(number.tiny)
    harness.assert_within(tilewright.rms_norm(**inputs, backend=backend), expected, bound)
    if inputs["residual"] is not None:
        harness.assert_same_bits(inputs["residual"], residual)


def some_tokens(inputs, tokens):
    return inputs | {n: inputs[n][tokens] for n in ("x", *WRITTEN) if inputs[n] is not None}


class TestRmsNorm(Contract):
    op, written, lone_views = "rms_norm", WRITTEN, ("x", "weight", *WRITTEN)
    sample, long_sample = Case(3, 72), Case(LONG, 4096)
    on_gpu = {"decode": Case(32, 4096)}
    opchecked = compiled = {"alone": Case(3, 72, has_residual=False)}
    far_axes = [(name, axis) for name in ("x", *WRITTEN) for axis in (0, 1)]
    make_inputs, some_tokens, check = map(staticmethod, (make_inputs, some_tokens, check))


@pytest.mark.sanitizer
@pytest.mark.parametrize("has_residual", [True, False])
@pytest.mark.parametrize("width", [1, 8, 70, 520, 4096, 5120, 16392, 24601])
def test_rows_of_every_width_in_place(width, has_residual, backend, device):
    case = Case(3, width, FP16 if width % 5 else BF16, has_residual, weight_offset=width % 3 / 2)
    inputs = make_inputs(case, device)
    with harness.among_guards(inputs, ("x", *WRITTEN), "compact") as placed:
        check(backend, placed | {"out": placed["x"]})


@at_scale
@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (70000, 16)], ids=str)
def test_any_count(shape, backend, device):
    check(backend, make_inputs(Case(*shape), device) | {"out": None})


@harness.kernels_only
def test_a_row_keeps_its_bits_in_any_batch(backend, device):
    case = Case(LONG if harness.ON_GPU else 5, 4096)
    inputs = make_inputs(case, device)
    whole = tilewright.rms_norm(**copied(inputs), backend=backend)
    for tokens in slice(1), slice(-2, None):
        part = tilewright.rms_norm(**some_tokens(copied(inputs), tokens), backend=backend)
        harness.assert_same_bits(part, whole[tokens])


@pytest.mark.gpu
@pytest.mark.backends("cuda")
def test_a_view_has_the_bits_of_its_copy(backend, device):
    inputs = make_inputs(Case(67, 5120, has_residual=False), device) | {"out": None}
    by_columns = inputs | {"x": inputs["x"].T.contiguous().T}
    results = [tilewright.rms_norm(**one, backend=backend) for one in (inputs, by_columns)]
    harness.assert_same_bits(*results)


def test_zeros_stay_zeros_and_nan_stays_in_its_row(backend, device):
    x = torch.tensor([[0, 0], [NAN, 1], [-6e4, 6e4]], dtype=FP16, device=device)
    zeros, spoilt, large = tilewright.rms_norm(x, x.new_ones(2), 0, backend=backend)
    assert not zeros.any() and spoilt.isnan().all() and large.tolist() == [-1, 1]


def test_it_compiles_in_place(backend, device):
    def step(out, x, **others):
        return tilewright.rms_norm(x, **others, out=x, backend=backend)

    batches = [make_inputs(Case(tokens, 72), device) for tokens in (2, 3)]
    harness.assert_compiles_whole(step, *batches)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 8)}, TypeError, "x must be torch.float16 or torch.bfloat16"),
        ({"weight": torch.ones(4).bfloat16()}, ValueError, r"weight must be of shape \[8\]"),
        ({"residual": torch.ones(2, 8).half()}, TypeError, "residual must be torch.bfloat16"),
        ({"eps": -1.0}, ValueError, "eps must be at least 0"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    with pytest.raises(error, match=f"^rms_norm: {message}"):
        tilewright.rms_norm(**make_inputs(Case(2, 8), torch.device("cpu")) | change)
