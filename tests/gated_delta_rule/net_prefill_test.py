"""The delta net's prefill against the oracle, with checkpoints, replays and bad values."""

import copy
from functools import partial
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright
from kernels.gated_delta_rule.net_cases import PATHS, Case, op_for
from tests import harness
from tests.gated_delta_rule import net_support
from tests.gated_delta_rule.net_support import CASES, TOKENS, check, check_guarded, make, run
from tests.gated_delta_rule.support import BF16, FP16, FP32, NAN, nothing_read_back_or_rebuilt
from tests.harness.execution import copied
from tilewright.ops.gated_delta_rule.cuda import config

any_dtype = pytest.mark.backends("torch", "triton", "ascend")
on_kernels = pytest.mark.backends("triton", "cuda")

PER_SEQUENCE = ("state_indices", "has_initial_state", "checkpoint_offsets", "checkpoint_indices")


def prefill(lengths, checkpoints=(), **fields):
    heads = {"value_heads": 2 if harness.ON_GPU else 1}
    return Case(lengths, prefill=True, checkpoints=checkpoints, **heads | fields)


def check_with_nan_in_new_rows(backend, inputs):
    new = inputs["state_indices"][~inputs["has_initial_state"]]
    inputs["state"][new] = inputs["conv_state"][new] = NAN
    check_guarded(backend, inputs)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", [name for name, case in PATHS.items() if case.prefill])
def test_every_path(backend, device, name):
    check_with_nan_in_new_rows(backend, make(name, device, dtype=BF16))


@any_dtype
@pytest.mark.parametrize(
    "name",
    [name for name, case in CASES.items() if case.prefill and case.dtype != BF16]
    + ["prefill_k256_v40"],
)
def test_other_dtypes_and_shapes(backend, device, name):
    check_with_nan_in_new_rows(backend, make(name, device))


@harness.gpu_kernels
@pytest.mark.parametrize("pool", [FP32, BF16], ids=str)
@pytest.mark.parametrize(("heads", "group"), [(1, 1), (2, 3), (16, 2)])
def test_many_uneven_sequences(backend, device, heads, group, pool):
    lengths = (700, 0, 1, 2, 3, 64, 65, 128, 300, 17, 449, 256)
    checkpoints = [length // 128 * (64, 128)[n % 2] for n, length in enumerate(lengths)]
    case = prefill(lengths, tuple(checkpoints), heads=heads, value_heads=heads * group, decay=1e-2)
    check_with_nan_in_new_rows(backend, make(case, device, seed=heads, state_dtype=pool))


@pytest.mark.sanitizer
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("pool", [FP32, FP16], ids=str)
@pytest.mark.parametrize("offset", [64, 192, 256, 384, 576, 640, 704])
def test_a_checkpoint_anywhere_among_the_pieces(backend, device, offset, pool, monkeypatch):
    """The cuts are at 192, 384 and 576."""
    monkeypatch.setattr(config, "_fastest_cutting", lambda *_: config.Cutting(192, 192, 4))
    case = prefill((704, 9), (offset, 0), decay=1e-3, state_dtype=pool)  # of no other test's shape
    check_with_nan_in_new_rows(backend, make(case, device, seed=offset // 64))


@pytest.mark.backends("torch", "ascend", *["triton", "cuda"] * harness.ON_GPU)
def test_long_sequences_that_all_resume(backend, device):
    case = prefill((700, 64, 515), (640, 64, 128), heads=2, value_heads=8, decay=1e-3)
    check(backend, make(case, device) | {"has_initial_state": None, "eps": 1e-3})


@on_kernels
@pytest.mark.parametrize("pool", [FP32, BF16, FP16] if harness.ON_GPU else [BF16], ids=str)
def test_a_checkpoint_has_the_bits_of_a_prefill_that_ends_there(backend, device, pool):
    inputs = make(prefill((130, 5), (128, 0), state_dtype=pool, decay=1e-2), device)
    cut = net_support.some_tokens(copied(inputs), slice(128))
    cut |= {name: inputs[name][:1] for name in PER_SEQUENCE[:2]} | dict.fromkeys(PER_SEQUENCE[2:])
    cut["cu_seqlens"] = inputs["cu_seqlens"][:2].clamp(max=128)
    with harness.batch_invariant():
        whole, part = run(backend, **inputs), run(backend, **cut)
    saved, home = inputs["checkpoint_indices"][0], inputs["state_indices"][0]
    harness.assert_same_bits(
        [whole[:128], inputs["state"][saved], inputs["conv_state"][saved]],
        [part, cut["state"][home], cut["conv_state"][home]],
    )


@harness.gpu_kernels
@pytest.mark.parametrize("value_heads", [2, 48])
def test_no_bit_depends_on_how_an_engine_divides_a_prompt(backend, device, value_heads):
    inputs = make(prefill((11000,), value_heads=value_heads, heads=2, decay=1e-2), device)
    divided, parts = copied(inputs), []
    with harness.batch_invariant():
        whole = run(backend, **inputs)
        for begin, end in pairwise([0, 64, 4288, 10944, 11000]):
            bounds = {"cu_seqlens": inputs["cu_seqlens"].clamp(max=end - begin)}
            parts.append(
                run(backend, **net_support.some_tokens(divided, slice(begin, end)) | bounds)
            )
    harness.assert_same_bits([torch.cat(parts), divided], [whole, inputs])


@harness.gpu_kernels
def test_a_prompt_has_the_same_bits_alone_and_in_a_batch(backend, device):
    """On `cuda`, the rule's kernel norms the lone one's outputs, and another kernel the batch's."""
    inputs = make(prefill((6001, 700, 3), heads=16, value_heads=32, decay=1e-2), device)
    alone = net_support.some_tokens(copied(inputs), slice(6001))
    alone |= {name: inputs[name][:1] for name in PER_SEQUENCE[:2]}
    alone["cu_seqlens"] = inputs["cu_seqlens"][:2]
    with harness.batch_invariant():
        expected = run(backend, **inputs)[:6001]
        for _ in range(8):
            harness.assert_same_bits(run(backend, **copied(alone)), expected)


def test_activations_far_below_zero_keep_their_precision(backend, device):
    inputs = make(prefill((70,), bias=True), device)
    inputs["conv_bias"] -= 6
    inputs["z"] -= 6
    check(backend, inputs)


@any_dtype
def test_outputs_past_the_range_of_fp16_are_normed(backend, device):
    inputs = make(prefill((3,), dtype=FP16), device)
    inputs["state"] *= 1e8
    assert check(backend, inputs).isfinite().all()


@pytest.mark.sanitizer
@settings(max_examples=40 if harness.ON_GPU else 6)
@given(data=st.data())
def test_no_value_reaches_another_sequences_rows(backend, device, data):
    inputs = make(prefill((64, 2), (64, 0), index_dtype=torch.int64), device)
    bad = st.sampled_from([-1, -64, 6, 2**31, 2**32 + 64, -(2**63)])
    for name, values in [
        ("state_indices", bad),
        ("checkpoint_indices", bad),
        ("checkpoint_offsets", bad | st.sampled_from([2, 32, 64, 128])),
    ]:
        for n, value in data.draw(st.dictionaries(st.integers(0, 1), values, max_size=1)).items():
            inputs[name][n] = value
    inputs["null_index"] = data.draw(st.integers(-1, 5))
    check_guarded(backend, inputs)


@pytest.mark.sanitizer
@pytest.mark.parametrize("value_heads", [2, 32] if harness.ON_GPU else [1])
def test_padding_gets_zeros_whatever_it_holds(backend, device, value_heads):
    inputs = make(prefill((2, 64), (0, 64), value_heads=value_heads), device)
    inputs["null_index"] = int(inputs["state_indices"][1])
    for name in TOKENS:
        inputs[name][2:] = NAN
    assert not check_guarded(backend, inputs)[2:].any()


@pytest.mark.parametrize("bounds", [[0, 5], [0, 2, 3, 4, 70], [0, 130, 140], [0]], ids=str)
def test_a_replay_serves_what_the_capture_and_the_update_both_have(backend, device, bounds):
    inputs = make(prefill((3, 64), (64, 64)), device)
    plan = tilewright.GatedDeltaPlan(4, 200, device)
    plan.update(inputs["cu_seqlens"].tolist())
    inputs |= {"plan": copy.copy(plan), "out": torch.full_like(inputs["z"], NAN)}
    inputs["cu_seqlens"] = torch.tensor((bounds + bounds[-1:] * 2)[:3], device=device)
    with harness.among_guards(inputs, net_support.WRITTEN) as placed:
        replay = partial(run, backend, **placed)
        if harness.ON_GPU and backend != "torch":
            replay = harness.replay_of(replay)
        before = copied(placed)
        plan.update(bounds)
        replay()
        net_support.assert_right(before, placed, placed["out"])


@pytest.mark.parametrize(
    ("passed", "meant"),
    [([0, 3, 67], [0, 3, 67]), ([2, 2, 66], [2, 2, 66]), ([-5, 99, 4], [0, 67, 67])],
    ids=str,
)
def test_bounds_on_the_device_stand_in_for_a_plan(backend, device, passed, meant):
    inputs = make(prefill((3, 64), (0, 64)), device)
    inputs["cu_seqlens"] = torch.tensor(meant, device=device)
    before, bounds = copied(inputs), {"cu_seqlens": torch.tensor(passed, device=device)}
    o = tilewright.gated_delta_prefill(**inputs | bounds, backend=backend)
    net_support.assert_right(before, inputs, o)
    if passed != meant:
        with harness.check_indices(), pytest.raises(ValueError, match=r"cu_seqlens\[0\]"):
            tilewright.gated_delta_prefill(**inputs | bounds, backend=backend)


@on_kernels
def test_nothing_is_read_back(backend, device):
    inputs = make(prefill((2,), (0,)), device)
    step = partial(op_for(tilewright, inputs), **inputs, backend=backend)
    with nothing_read_back_or_rebuilt():
        step()


@pytest.mark.parametrize("lengths", [(), (0, 0)], ids=str)
def test_no_tokens(backend, device, lengths):
    check_guarded(backend, make(prefill(lengths), device))


@any_dtype
@pytest.mark.parametrize(
    "changes",
    [{"key_dim": 0}, {"value_dim": 0}, {"value_heads": 0}],
    ids=str,
)
def test_sizes_of_0(backend, device, changes):
    check_guarded(backend, make(prefill((2,), key_dim=8, value_dim=8), device, **changes))


def test_the_checked_mode_refuses_a_checkpoint_in_a_live_row(device):
    inputs, step = make("prefill", device), partial(run, "torch")
    inputs["checkpoint_indices"][1:] = 99  # of sequences that save nothing
    with harness.check_indices():
        step(**inputs)
        inputs["checkpoint_indices"][0] = inputs["state_indices"][1]
        harness.assert_refused(step, inputs, ValueError, "checkpoint_indices.* free of repeats")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("plan", lambda _: [0, 73], "plan must be a GatedDeltaPlan, got list"),
        ("qkv", lambda x: x[1:], "the tokens of qkv must be 73, as in the plan's last update"),
        ("state_indices", lambda x: x[:, None], r"state_indices must be of shape \[4\]"),
        ("has_initial_state", lambda x: x.int(), "has_initial_state must be torch.bool"),
        ("checkpoint_indices", lambda _: None, "checkpoint_indices must be given with checkpoint_"),
        ("conv_state", lambda x: x[..., :2], "the columns of conv_state must be at least 3"),
    ],
)
def test_what_does_not_fit_is_refused(device, name, spoil, message):
    inputs = make("prefill", device)
    inputs[name] = spoil(inputs.get(name))
    errors = (ValueError, TypeError)
    harness.assert_refused(partial(run, None), inputs, errors, f"^gated_delta_prefill: {message}")
