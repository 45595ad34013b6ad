"""Where the inputs and the true results fit their dtypes, no step between them loses its range."""

import pytest
import torch

from kernels.gated_delta_rule.cases import Case
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, FP16, check, either_op, make, oracle

NORMED = {"use_qk_l2norm_in_kernel": True}


def times(inputs, tokens=slice(None), **factors):
    """Multiply some tokens of each tensor that is named. `state` is multiplied whole."""
    for name, factor in factors.items():
        x = inputs[support.state_name(inputs)] if name == "state" else inputs[name][:, tokens]
        x.copy_(x.double() * factor)
    return inputs


def sizes(inputs, low, high):
    """A factor for each token, [1, T, 1], evenly spread in its logarithm."""
    exponents = torch.rand(1, inputs["q"].shape[1], 1).to(inputs["q"].device)
    return low * (high / low) ** exponents


def keys_of_sizes(inputs, low, high):
    """The same rule in other units: k grows by a factor, v too, and beta falls by its square."""
    factors = sizes(inputs, low, high)
    return times(inputs, k=factors[..., None], v=factors[..., None], beta=factors**-2)


def rows_of_sizes(inputs, low, high):
    return times(inputs, **{name: sizes(inputs, low, high)[..., None] for name in "qk"})


def cleared_at(inputs, token):
    inputs["g"][:, token] = -100
    return inputs


SOME = slice(1, None, 3)

KINDS = {
    "zero_keys": lambda x: times(times(x, v=50), SOME, k=0) | NORMED,
    "only_zero_keys": lambda x: times(x, k=0, v=1e4) | NORMED,
    "zero_queries": lambda x: times(times(x, v=1e3), SOME, q=0) | NORMED,
    "tiny_rows_and_large_values": lambda x: times(x, q=1e-3, k=1e-3, v=1e3) | NORMED,
    "subnormal_rows": lambda x: times(x, q=1e-5, k=1e-5, v=1e3, state=10) | NORMED,
    "huge_rows_and_small_values": lambda x: times(x, q=5e4, k=5e4, v=1e-2, state=1e-2) | NORMED,
    "rows_of_every_size": lambda x: times(rows_of_sizes(x, 1e-6, 5e4), v=1e3) | NORMED,
    "large_queries_and_a_small_scale": lambda x: times(x, q=5e4, k=30, beta=1e-3) | {"scale": 1e-4},
    "small_queries_and_a_large_scale": lambda x: times(x, q=1e-5) | {"scale": 1e6},
    "large_keys_and_a_small_beta": lambda x: times(x, q=3e3, k=3e3, beta=1e-7, state=3e-4),
    "small_keys_and_a_large_beta": lambda x: times(x, q=1e-3, k=1e-3, beta=1e6, v=1e3),
    "keys_of_every_size": lambda x: keys_of_sizes(x, 1e-3, 1e4),
    "the_largest_values": lambda x: times(x, v=1.2e4, state=4e4, beta=2) | {"scale": 0.05},
    "tiny_values": lambda x: times(x, v=1e-6, state=1e-6) | {"scale": 1e5},
    "a_tiny_beta": lambda x: times(x, beta=1e-7, state=0) | {"scale": 1e6},
    "a_large_state_and_small_queries": lambda x: times(x, state=1e7, q=1e-3),
    "a_huge_state": lambda x: times(x, state=1e15) | {"scale": 1e-13},
    "a_large_state_that_fades": lambda x: times(x, state=1e7, q=1e-2, g=30),
    "a_huge_state_that_is_cleared": lambda x: cleared_at(times(x, state=1e15), 0),
    "large_values_that_are_cleared": lambda x: cleared_at(
        times(times(x, v=1e-2), slice(-6, -4), v=1e6), -3
    ),
}


def one_sequence(device, tokens, **fields):
    return make(Case((tokens,), packed=False, value_heads=1, **fields), device)


def check_in_range(step, inputs):
    assert oracle(inputs)[0].to(inputs["q"].dtype).isfinite().all(), "the case itself is unfair"
    check(step, inputs)


@either_op
@pytest.mark.parametrize("dtype", [FP16, BF16] if harness.ON_GPU else [FP16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind(step, device, kind, dtype, decode):
    inputs = one_sequence(device, 8 if decode else 140, decode=decode, dtype=dtype)
    check_in_range(step, KINDS[kind](inputs))


@either_op
def test_bf16_keys_of_sizes_that_fp16_cannot_span(step, device, decode):
    inputs = one_sequence(device, 8 if decode else 140, decode=decode)
    check_in_range(step, keys_of_sizes(inputs, 1e-8, 1e8))


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["v", "initial_state"])
def test_a_value_that_is_not_finite_makes_no_finite_result_wrong(step, device, where, value):
    inputs = one_sequence(device, 140, dtype=FP16)
    expected = oracle(inputs)
    inputs[where][(0, 60, 0, 5) if where == "v" else (0, 0, 3, 5)] = value
    for got, right in zip(step(**inputs), expected, strict=True):
        assert not got[..., 5].isfinite().all()
        miss = (got.double() - right).nan_to_num(0, 0, 0)
        assert miss.norm() < 0.01 * right.norm()


@support.at_scale
@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("rows_of_every_size", marks=pytest.mark.sanitizer),
        "zero_keys",
        "keys_of_every_size",
        "a_large_state_and_small_queries",
    ],
)
def test_a_sequence_that_is_cut_into_pieces(step, device, kind):
    inputs = one_sequence(device, 2900, dtype=FP16, decay=1e-3, beta_shift=-4.0)
    check_in_range(step, KINDS[kind](inputs))


@support.at_scale
@pytest.mark.sanitizer
def test_a_block_runs_on_into_a_sequence_of_another_size(step, device):
    inputs = make(Case((130, 70, 0, 65), value_heads=34, dtype=FP16, state="pool"), device)
    inputs["initial_state"][inputs["state_indices"][0]] *= 1e7
    times(inputs, slice(130, 200), k=1e-4, v=1e3)
    check_in_range(step, inputs | NORMED | {"scale": 1e-3})


@harness.kernels_only
def test_a_neighbours_size_changes_no_bit(step, device):
    inputs = make(Case((70, 5), value_heads=1, dtype=FP16), device) | NORMED
    with harness.batch_invariant():
        o, final = step(**inputs)
        times(inputs, slice(70, None), **dict.fromkeys(support.PER_TOKEN[:3], 1e4))
        inputs["initial_state"][1] *= 1e9
        other_o, other_final = step(**inputs)
    harness.assert_same_bits([other_o[:, :70], other_final[0]], [o[:, :70], final[0]])


def test_with_no_gate_and_no_beta_a_huge_state_keeps_its_bits(step, device):
    inputs = times(one_sequence(device, 70, dtype=FP16, decay=0.0), state=1e12, beta=0)
    _, final = check(step, inputs | {"scale": 1e-10})
    harness.assert_same_bits(final, inputs["initial_state"])
