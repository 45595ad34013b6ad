"""The gated delta rule's plan, and its refusals of bad input."""

import pytest
import torch

import tilewright
from kernels.gated_delta_rule import cases
from kernels.gated_delta_rule.cases import RAW, Case, decoding
from tests import harness
from tests.gated_delta_rule.support import check, make, planned, state_name, step_on
from tilewright import GatedDeltaPlan

SMALL = {"heads": 2, "value_heads": 4, "key_dim": 16, "value_dim": 8, "state": "pool", **RAW}
PREFILL, DECODE = Case((4, 1), **SMALL), decoding(2, **SMALL)


# The plan


def test_the_tables_of_a_plan(device):
    plan = GatedDeltaPlan(9, 1000, device)
    plan.update([0, 900, 1000])
    plan.update((0, 3, 68, 68, 71, 199))
    chunks = [[0, 0], [1, 0], [1, 1], [3, 0], [4, 0], [4, 1], [-1, -1], [-1, -1]]
    expected = [[0, 3, 68, 68, 71, 199], [4, 1, 0, 3, 2], [0, 1, 3, 3, 4, 6], chunks]
    for tables, place in ((plan.tables, device), (plan.host_tables, torch.device("cpu"))):
        assert [table.tolist() for table in tables] == expected
        assert {(table.device, table.dtype) for table in tables} == {(place, torch.int32)}


def test_an_update_with_the_same_counts_moves_nothing(device):
    plan = GatedDeltaPlan(4, 300, device)
    places = []
    for bounds in ([0, 1, 2, 200], [0, 300], [0, 65, 130, 200]):
        plan.update(bounds)
        places.append([(table.data_ptr(), table.shape) for table in plan.tables])
    assert places[0] == places[2]


def test_a_plan_made_in_inference_mode_can_be_updated_outside_it(device):
    with torch.inference_mode():
        plan = GatedDeltaPlan.build([0, 2, 5], device)
    plan.update([0, 4])
    assert plan.tables.cu_seqlens.tolist() == [0, 4]


@pytest.mark.gpu
def test_updates_queue_up_with_no_sync(device):
    plan = GatedDeltaPlan(2, 100, device)

    def updates():
        torch.cuda._sleep(5_000_000)
        seen = []
        for first in range(10):
            plan.update([0, first, 100])
            seen.append(plan.tables.cu_seqlens.clone())
        return torch.stack(seen)

    harness.assert_never_syncs(updates, {})
    assert updates()[:, 1].tolist() == list(range(10))


def test_a_plan_wins_over_cu_seqlens(backend, device):
    inputs = planned(make("plain", device, lengths=(2, 3), value_heads=1))
    other = inputs | {"cu_seqlens": inputs["cu_seqlens"][::2]}
    harness.assert_same_bits(step_on(backend)(**other), check(step_on(backend), inputs))


@pytest.mark.parametrize(
    ("bounds", "error", "message"),
    [
        (torch.tensor([0, 1]), TypeError, "cu_seqlens_host must be a list .*, got Tensor"),
        ([], ValueError, "cu_seqlens_host must be at least one bound"),
        ([1, 2], ValueError, r"cu_seqlens_host\[0\] must be 0, got 1"),
        ([0, 5, 4], ValueError, r"cu_seqlens_host\[2\] must be at least 5, got 4"),
        ([0, 2.0], TypeError, r"cu_seqlens_host\[1\] must be an int, got 2.0"),
        ([0, 1, 2, 3], ValueError, "the number of sequences must be from 0 to 2, got 3"),
        ([0, 11], ValueError, "the number of tokens must be from 0 to 10, got 11"),
    ],
)
def test_a_bad_update_leaves_the_plan_as_it_was(device, bounds, error, message):
    plan = GatedDeltaPlan.build([0, 4, 10], device)
    with pytest.raises(error, match=f"^GatedDeltaPlan.update: {message}"):
        plan.update(bounds)
    assert (plan.tokens, plan.tables.cu_seqlens.tolist()) == (10, [0, 4, 10])


def test_bad_sizes_of_a_plan_are_refused(device):
    with pytest.raises(ValueError, match=r"max_sequences must be from 0 .*, got -1"):
        GatedDeltaPlan(-1, 4, device)
    with pytest.raises(TypeError, match="max_tokens must be an int"):
        GatedDeltaPlan(1, 4.0, device)
    with pytest.raises(ValueError, match=r"^GatedDeltaPlan\.build: cu_seqlens_host must be"):
        GatedDeltaPlan.build([], device)


# Bad input

# The argument, what is done to it, the error, and what its message says from the op's name on.
# STATE stands for `initial_state` or `state`.
BAD_FOR_BOTH = [
    ("q", lambda x: x.double(), TypeError, "q must be .*float32, got torch.float64"),
    ("q", lambda x: x[0], ValueError, r"q must be of shape \[B, T, H, K\]"),
    ("k", lambda x: x.half(), TypeError, "k must be torch.bfloat16, got torch.float16"),
    ("k", lambda x: x[..., :8], ValueError, r"k must be of shape \[., ., 2, 16\], got .*2, 8\]"),
    ("v", lambda x: x.to_sparse(), TypeError, "v must be a dense tensor"),
    ("v", lambda x: x.float(), TypeError, "v must be torch.bfloat16, got torch.float32"),
    ("v", lambda x: x[:, :0], ValueError, "v must be of shape"),
    ("v", lambda x: x[:, :, :3], ValueError, "the heads of v must be a multiple of the 2 .* got 3"),
    ("v", lambda x: x.repeat(1, 1, 1, 33), ValueError, "the head size of v .* 256, got 264"),
    ("g", lambda x: x.half(), TypeError, "g must be .*, got torch.float16"),
    ("g", lambda x: x[..., :2], ValueError, r"g must be of shape \[., ., 4\], got \[., ., 2\]"),
    ("beta", lambda x: x[..., None], ValueError, "beta must be of shape"),
    ("scale", lambda x: "1", TypeError, "scale must be a float, got '1'"),
    ("scale", lambda x: torch.ones(()), TypeError, "scale must be a float"),
    ("A_log", lambda x: None, ValueError, "A_log must be given with dt_bias, got None"),
    ("A_log", lambda x: x[:2], ValueError, r"A_log must be of shape \[4\], got \[2\]"),
    ("dt_bias", lambda x: None, ValueError, "dt_bias must be given with A_log, got None"),
    ("dt_bias", lambda x: x.double(), TypeError, "dt_bias must be .*, got torch.float64"),
    ("state_v_first", lambda x: True, ValueError, r"STATE must be of shape \[rows, 4, 8, 16\]"),
    ("STATE", lambda x: x.double(), TypeError, "STATE must be .*, got torch.float64"),
    ("state_indices", lambda x: None, ValueError, r"STATE must be of shape \[2, 4, 16, 8\]"),
    ("state_indices", lambda x: x[:1], ValueError, r"state_indices must be of shape \[2\]"),
    ("state_indices", lambda x: x.float(), TypeError, "state_indices must be .*torch.float32"),
    ("out", lambda x: x.float(), TypeError, "out must be torch.bfloat16, got torch.float32"),
    ("out", lambda x: x[..., :4], ValueError, "out must be of shape"),
    ("out", lambda x: x[..., :1].expand_as(x), ValueError, "out must be .* do not share memory"),
]
BAD_FOR_PREFILL = [
    ("initial_state", lambda x: None, ValueError, "initial_state must be given as a pool"),
    ("cu_seqlens", lambda x: x.float(), TypeError, "cu_seqlens must be .*, got torch.float32"),
    ("cu_seqlens", lambda x: x[None], ValueError, r"cu_seqlens must be of shape \[N \+ 1\]"),
    ("cu_seqlens", lambda x: x[:0], ValueError, "cu_seqlens must be at least one bound"),
    ("plan", lambda x: [0, 4, 5], TypeError, "plan must be a GatedDeltaPlan, got list"),
    ("plan", lambda x: GatedDeltaPlan(2, 5, "cpu"), ValueError, "the tokens of q must be 0, .* 5"),
    ("plan", lambda x: GatedDeltaPlan.build([0, 4, 5], "meta"), ValueError, "plan must be on"),
    ("group", lambda x: 0, TypeError, "group must be a process group .*, got int"),
]
BAD_INPUTS = [(DECODE, *row) for row in BAD_FOR_BOTH]
BAD_INPUTS += [(PREFILL, *row) for row in BAD_FOR_BOTH + BAD_FOR_PREFILL]


@pytest.mark.parametrize(
    ("case", "name", "spoil", "error", "message"), BAD_INPUTS, ids=[row[1] for row in BAD_INPUTS]
)
def test_bad_input_is_refused_before_any_write(case, name, spoil, error, message):
    """Validation is the same on every device."""
    inputs = make(case, torch.device("cpu"))
    inputs["out"] = torch.zeros_like(inputs["v"])
    op = cases.op_for(tilewright, inputs)
    name, message = (text.replace("STATE", state_name(inputs)) for text in (name, message))

    def spoiled(**inputs):
        op(**inputs | {name: spoil(inputs.get(name))})

    harness.assert_refused(spoiled, inputs, error, f"^{op.__name__}: {message}")


def test_packed_sequences_need_a_batch_of_one(device):
    inputs = make("dense", device, lengths=(3, 3))
    inputs["cu_seqlens"] = torch.tensor([0, 1, 3], device=device)
    for call in (inputs, planned(inputs)):
        harness.assert_refused(step_on(None), call, ValueError, "batch size of q must be 1.* got 2")


@pytest.mark.parametrize(
    ("case", "name", "values", "message"),
    [
        (PREFILL, "state_indices", [0, 4], r"state_indices must be -1 or in \[0, 4\), got 4"),
        (DECODE, "state_indices", [1, 1], "state_indices must be free of repeats, got 1"),
        (PREFILL, "cu_seqlens", [0, 4, 3], r"cu_seqlens\[2\] must be from 4 to 5, got 3"),
        (PREFILL, "cu_seqlens", [0, 4, 6], r"cu_seqlens\[2\] must be from 4 to 5, got 6"),
        (PREFILL, "cu_seqlens", [-1, 4, 5], r"cu_seqlens\[0\] must be from 0 to 5, got -1"),
    ],
)
def test_check_mode_refuses_a_stray_index(device, case, name, values, message):
    inputs, step = make(case, device), step_on("torch")
    with harness.check_indices():
        check(step, inputs | {"state_indices": torch.tensor([-1, -1], device=device)})
        stray = inputs | {name: torch.tensor(values, device=device)}
        harness.assert_refused(step, stray, ValueError, message)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", ["k21_v5", "decode_k21_v5"])
def test_triton_and_not_torch_takes_other_head_sizes(device, shape, caplog):
    check(step_on(None), make(cases.SHAPES[shape], device))
    assert "falls back to torch" not in caplog.text
