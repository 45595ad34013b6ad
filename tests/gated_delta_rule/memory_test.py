"""What the gated delta rule reads and writes: padding, empty input, views and large counts."""

import copy

import pytest
import torch

from kernels.gated_delta_rule import cases
from kernels.gated_delta_rule.cases import Case, decoding
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, both_ops, check, check_guarded, make, planned

SHORT = {"lengths": (3, 3, 3)}


def with_final(inputs):
    return inputs if "state" in inputs else inputs | {"output_final_state": True}


# Padding and empty input


@both_ops
def test_only_the_rows_of_live_indices_change(step, device, path):
    inputs = with_final(make(path, device, **SHORT))
    inputs["state_indices"].copy_(torch.tensor([2, -1, 0]))
    check_guarded(step, support.with_padding(inputs, sequence=1))


@both_ops
@pytest.mark.parametrize(
    ("dtype", "indices"),
    [(torch.int32, [5, -2, 2**31 - 1]), (torch.int64, [2**32, 4, 1 - 2**32])],
    ids=["int32", "int64"],
)
def test_indices_out_of_range_are_padding(step, device, path, dtype, indices):
    inputs = with_final(make(path, device, **SHORT))
    check_guarded(step, inputs | {"state_indices": torch.tensor(indices, dtype=dtype).to(device)})


@both_ops
@pytest.mark.parametrize("null", [0, 3])
def test_the_null_index_is_padding_however_often_it_comes(step, device, path, null):
    inputs = with_final(make(path, device, **SHORT))
    inputs["state_indices"].copy_(torch.tensor([-1, 2, -1]))
    check(step, copy.deepcopy(inputs))
    expected = harness.outcome(step, inputs)
    nulls = {"state_indices": torch.tensor([null, 2, null], device=device), "null_index": null}
    with harness.check_indices():
        got = harness.outcome(step, inputs | nulls)
    for name in ("returned", support.state_name(inputs)):
        harness.assert_same_bits(got[name], expected[name])


@both_ops
def test_a_pool_with_no_rows(step, device, path):
    inputs = with_final(make(path, device, **SHORT, value_heads=1))
    name = support.state_name(inputs)
    check_guarded(step, inputs | {name: inputs[name][:0]})


@pytest.mark.parametrize("state", [None, "given", "pool"])
@pytest.mark.parametrize("lengths", [(65, 0, 3), (0,)], ids=str)
def test_an_empty_sequence_keeps_the_bits_of_its_state(step, device, lengths, state):
    inputs = make(Case(lengths, state=state, value_heads=1), device)
    empty, expected = lengths.index(0), 0
    if state is not None:
        row = inputs["state_indices"][empty] if state == "pool" else empty
        expected = inputs["initial_state"][row].clone()
    _, final = check_guarded(step, planned(inputs) if state == "pool" else inputs)
    assert (final[empty] == expected).all()


EMPTY = {
    "no_sequences": Case(()),
    "no_batch": Case((), packed=False),
    "no_tokens": Case((0, 0), packed=False),
    "no_value_heads": Case(value_heads=0),
    "no_heads": Case(heads=0, value_heads=0, raw_gates=True),
    "decode_no_batch": decoding(0, state="pool"),
    "decode_no_tokens": decoding(2, 0),
    "decode_no_heads": decoding(2, heads=0, value_heads=0),
}


@pytest.mark.parametrize("name", EMPTY)
def test_a_count_of_zero(step, device, name):
    inputs = make(EMPTY[name], device)
    check_guarded(step, inputs)
    check(step, planned(inputs))


@support.any_shape
@both_ops
@pytest.mark.parametrize("size", ["key_dim", "value_dim"])
def test_a_head_size_of_zero(step, device, path, size):
    check_guarded(step, with_final(make(path, device, **{size: 0})))


@pytest.mark.parametrize(
    "bounds",
    [
        pytest.param([3, 10, 12], marks=pytest.mark.sanitizer),
        [-5, 10, 2**40],
        [80, 90, 100],
        [0, 0, 0],
        [7],
    ],
    ids=str,
)
def test_bounds_are_clamped_and_tokens_outside_them_get_zeros(step, device, bounds):
    inputs = make(Case((80, 0), value_heads=1), device)
    inputs["cu_seqlens"] = torch.tensor(bounds, device=device)
    inputs["initial_state"] = inputs["initial_state"][: len(bounds) - 1]
    for name in support.PER_TOKEN:
        inputs[name][0, : max(bounds[0], 0)] = inputs[name][0, min(bounds[-1], 80) :] = support.NAN
    check_guarded(step, inputs)


def run_among_guards(step, inputs):
    with harness.among_guards(inputs | {"out": inputs["v"]}, [*inputs, "out"]) as placed:
        step(**placed)


@pytest.mark.sanitizer
def test_decreasing_bounds_stay_inside_the_tensors(step, device):
    inputs = make("engine", device, lengths=(70, 0, 0, 0), value_heads=1, final=True)
    inputs["cu_seqlens"].copy_(torch.tensor([60, 2**31 - 1, -(2**31), 70, 1]))
    run_among_guards(step, inputs)


@support.at_scale
@pytest.mark.parametrize("invariant", [False, True])
def test_long_overlapping_sequences_stay_inside_the_tensors(step, device, invariant):
    inputs = make("engine", device, lengths=(13000, 0, 0, 0, 0), value_heads=1, final=True)
    inputs["cu_seqlens"].copy_(torch.tensor([0, 13000] * 3))
    with harness.batch_invariant(invariant):
        run_among_guards(step, inputs)


# Views


@pytest.mark.gpu
@both_ops
def test_some_back_end_serves_an_unaligned_operand(device, path):
    for name in ("q", "k", "v", "out", "state"):
        check_guarded(support.step_on(None), make(path, device), **{name: "offset"})


@both_ops
def test_gates_as_even_and_odd_columns_of_one_tensor(step, device, path):
    inputs = make(path, device, **SHORT)
    both = torch.stack([inputs["g"], inputs["beta"]], dim=-1)
    check(step, inputs | {"g": both[..., 0], "beta": both[..., 1]})


@pytest.mark.parametrize("path", ["dense", "decode_8"])
def test_heads_ahead_of_tokens_in_memory(step, device, path):
    inputs = make(path, device, lengths=(5, 5), heads=1 + harness.ON_GPU, value_heads=2)
    inputs["out"] = inputs["v"].clone()
    names = (*support.PER_TOKEN, "out")
    views = {name: inputs[name].transpose(1, 2).contiguous().transpose(1, 2) for name in names}
    check(step, inputs | views)


def test_broadcast_gates_and_initial_state(step, device):
    inputs = make("dense", device, lengths=(5, 5))
    names = ("g", "beta", "initial_state")
    check(step, inputs | {name: inputs[name][:1].expand_as(inputs[name]) for name in names})


@harness.cuda_kernels
@pytest.mark.parametrize("v_first", [False, True])
def test_a_pool_that_tma_cannot_move_gives_the_same_bits(step, device, v_first):
    inputs = make(Case((130, 0, 4500), state="pool", v_first=v_first), device)
    expected = harness.outcome(step, inputs)
    pool = inputs["initial_state"].repeat_interleave(2, dim=3)[..., ::2]
    results = step(**inputs | {"initial_state": pool})
    harness.assert_same_bits([*results, pool], [*expected["returned"], expected["initial_state"]])


@pytest.mark.parametrize(
    "case", ["plain", "decode_8", Case((70, 4500, 3), decay=1e-3)], ids=["short", "decode", "long"]
)
def test_out_may_be_v(step, device, interpreted, case):
    if interpreted and isinstance(case, Case):
        pytest.skip("too slow in Triton's interpreter")
    inputs = make(case, device)
    expected = harness.outcome(step, inputs)
    o, final = step(**inputs, out=inputs["v"])
    assert o is inputs["v"]
    name = support.state_name(inputs)
    harness.assert_same_bits([o, final, inputs[name]], [*expected["returned"], expected[name]])


# Counts past 16 bits


def first_outputs(inputs):
    """Those of one-token sequences that start from zeros: a multiple of v."""
    q, k, v = (inputs[name].float() for name in "qkv")
    return (q * k).sum(-1, keepdim=True) * inputs["beta"][..., None] * v * q.shape[-1] ** -0.5


@support.at_scale
@pytest.mark.parametrize(("sequences", "value_heads"), [(2050, 32), (66000, 1)])
def test_many_sequences_of_one_token(step, device, sequences, value_heads):
    if not harness.ON_GPU:
        sequences, value_heads = sequences // 100, value_heads * 2
    inputs = make(Case((1,) * sequences, value_heads=value_heads, state=None, final=False), device)
    for call in (inputs, planned(inputs)):
        o, _ = step(**call)
        support.assert_close(o, first_outputs(inputs).double(), cases.PREFILL_TOLERANCE[BF16])


@pytest.mark.gpu
def test_a_decode_step_of_more_than_65535_sequences(step, device):
    inputs = make(decoding(66000, value_heads=1, state=None), device)
    indices = torch.full([66000], -1, device=device)
    indices[-3:] = torch.arange(3)
    pool = torch.zeros(3, 1, 128, 128, device=device)
    o, _ = step(**inputs, state=pool, state_indices=indices)
    expected = first_outputs(inputs).double()
    expected[:-3] = 0
    support.assert_close(o, expected, cases.ROUNDING_TOLERANCE[BF16])
