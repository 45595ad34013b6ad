"""The delta net's step against the oracle, with drafts, padding and bad values."""

from functools import partial
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernels.gated_delta_rule.net_cases import PATHS, SHAPES, Case
from tests import harness
from tests.gated_delta_rule.net_support import (
    TOKENS,
    WRITTEN,
    check,
    check_guarded,
    make,
    run,
    some_tokens,
)
from tests.gated_delta_rule.support import BF16, FP16, FP32, NAN
from tests.harness.execution import copied

any_shape = pytest.mark.backends("torch", "triton", "ascend")

POOLS = (FP32, BF16, FP16)


@pytest.mark.sanitizer
@pytest.mark.parametrize("name", [name for name, case in PATHS.items() if not case.prefill])
def test_every_path(backend, device, name):
    check(backend, make(name, device))


@any_shape
@pytest.mark.parametrize("name", [name for name, case in SHAPES.items() if not case.prefill])
def test_other_shapes(backend, device, name):
    check(backend, make(name, device))


@harness.gpu_kernels
@pytest.mark.parametrize(
    ("dtype", "group", "sequences", "drafts", "pool"),
    harness.sample(
        product((BF16, FP16), (1, 2, 3, 4, 8), (1, 2, 7, 33, 203), (0, 1, 2, 4, 5, 8), POOLS), 24
    ),
    ids=str,
)
def test_the_shapes_of_engines(backend, device, dtype, group, sequences, drafts, pool, request):
    if sequences * drafts > 100:
        request.getfixturevalue("much_memory")
    heads = 16 if sequences <= 2 else 4 if sequences <= 33 else 1
    lengths = tuple((drafts - n) % (drafts + 1) if drafts else 1 for n in range(sequences))
    case = Case(lengths, drafts=drafts, heads=heads, value_heads=heads * group, dtype=dtype)
    layout, activation = (group + drafts) % 2 == 0, "sigmoid" if group == 3 else "silu"
    options = {"channels_last": layout, "bias": dtype == FP16, "activation": activation}
    check(backend, make(case, device, state_dtype=pool, **options))


def test_eps_is_the_rms_norms_alone(backend, device):
    check(backend, make("step", device, lengths=(1,)) | {"eps": 0.01})


def test_drafts_need_neither_bounds_nor_counts(backend, device):
    inputs = make("drafts", device, lengths=(1, 1), heads=1, value_heads=1)
    for absent in ("cu_seqlens", "num_accepted_tokens"):
        check(backend, {name: x for name, x in inputs.items() if name != absent})


@harness.kernels_only
@pytest.mark.parametrize("pool", POOLS if harness.ON_GPU else [BF16], ids=str)
def test_drafts_give_the_bits_of_one_token_at_a_time(backend, device, pool):
    inputs = make("drafts", device, lengths=(4,), heads=1, value_heads=2, state_dtype=pool)
    del inputs["num_accepted_tokens"]
    alone, rows = copied(inputs), inputs["state_indices"][0]
    alone["state_indices"], alone["cu_seqlens"] = rows[:1], None
    with harness.batch_invariant():
        o = run(backend, **inputs)
        for t, row in enumerate(rows):
            one = run(backend, **some_tokens(alone, slice(t, t + 1)))
            got = [o[t], inputs["state"][row], inputs["conv_state"][rows[0], :, t : t + 3]]
            expected = [one[0], alone["state"][rows[0]], alone["conv_state"][rows[0], :, :3]]
            harness.assert_same_bits(got, expected)


@harness.gpu_kernels
def test_a_sequence_has_the_same_bits_in_any_batch(backend, device):
    inputs = make("drafts", device, lengths=(4,) * 150)
    alone = some_tokens(copied(inputs), slice(4)) | {"cu_seqlens": inputs["cu_seqlens"][:2]}
    alone |= {name: inputs[name][:1] for name in ("state_indices", "num_accepted_tokens")}
    rows = alone["state_indices"][0]
    with harness.batch_invariant():
        got, expected = ([run(backend, **x)[:4], x["state"][rows]] for x in (inputs, alone))
    harness.assert_same_bits(got, expected)


@harness.cuda_kernels
@pytest.mark.parametrize("name", ["step", "drafts", "records"])
@pytest.mark.parametrize("group", [1, 3, 5])
def test_every_size_of_cluster_gives_the_same_bits(backend, device, name, group):
    """Padding makes the grid larger, and so its clusters smaller."""
    inputs, outcomes = make(name, device, heads=1, value_heads=group), []
    real, tokens = len(inputs["state_indices"]), len(inputs["qkv"])
    for sequences in (real, 14, 40, 100, 300):
        padded, more = copied(inputs), sequences - real
        fills = {"state_indices": -1, "num_accepted_tokens": 1, "cu_seqlens": tokens}
        fills |= {} if "cu_seqlens" in inputs else dict.fromkeys(TOKENS, 0)
        for key in fills.keys() & inputs.keys():
            x = inputs[key]
            padded[key] = torch.cat([x, x.new_full((more, *x.shape[1:]), fills[key])])
        o = run(backend, **padded)[:tokens]
        outcomes.append([o, *(padded[key] for key in WRITTEN if key in padded)])
    harness.assert_same_bits(outcomes[1:], outcomes[:1] * 4)


@harness.gpu_kernels
@pytest.mark.parametrize("name", ["drafts", "records"])
def test_the_kernel_ahead_may_write_the_indices(backend, device, name):
    """That kernel is a step, which copies them from its `qkv` to its `conv_state`."""
    inputs, ahead = make(name, device), make("step", device, lengths=(1,), value_heads=16)
    right = copied(inputs)
    names = ("state_indices", "cu_seqlens", "num_accepted_tokens")
    values = torch.cat([inputs[name].flatten() for name in names])
    ahead["qkv"][0].view(torch.int32)[: len(values)] = values
    copies = ahead["conv_state"][int(ahead["state_indices"]), :, 2].view(torch.int32)[: len(values)]
    parts = copies.split([inputs[name].numel() for name in names])
    inputs |= {name: x.view_as(inputs[name]) for name, x in zip(names, parts, strict=True)}
    expected = run(backend, **right)
    run(backend, **copied(ahead))
    copies.copy_(values.roll(1))
    torch.cuda._sleep(10_000_000)  # so that both wait in the queue
    run(backend, **ahead)
    harness.assert_same_bits([run(backend, **inputs), inputs["state"]], [expected, right["state"]])


@pytest.mark.sanitizer
def test_padding_reads_and_writes_nothing(backend, device):
    """Only sequence 0 is live, and its second token has no row. Tokens 0 and 14 are in none."""
    inputs = make(Case((3, 1, 1, 1, 1, 1, 4, 3), drafts=3), device)
    rows = torch.arange(1, 22).view(7, 3)
    rows[0, 1], rows[1, 0], rows[2, 1], rows[3, 0] = -1, 0, -1, len(inputs["conv_state"]) - 1
    integers = partial(torch.tensor, device=device)
    inputs |= {
        "state_indices": rows.to(device),
        "cu_seqlens": integers([1, 4, 5, 6, 7, 8, 9, 14]),
        "num_accepted_tokens": integers([3, 2, 2, 1, 0, 4, 1]),
        "conv_state": inputs["conv_state"][:-1],
        "null_index": 0,
    }
    for name in TOKENS:
        inputs[name][0] = inputs[name][4:] = NAN
    inputs["state"][4:] = inputs["conv_state"][2:] = NAN
    o = check_guarded(backend, inputs)
    assert o.flatten(1).any(1).nonzero()[:, 0].tolist() == [1, 2, 3]


@pytest.mark.sanitizer
@settings(max_examples=60 if harness.ON_GPU else 10)
@given(data=st.data())
def test_no_value_reaches_another_sequences_rows(backend, device, data):
    inputs = make(Case((2, 1, 2), drafts=2, value_heads=1, index_dtype=torch.int64), device)
    bad = st.sampled_from([-1, -2, 8, 2**31, 2**32 + 1, -(2**63)])
    for name, values in [
        ("state_indices", bad),
        ("num_accepted_tokens", bad | st.integers(0, 3)),
        ("cu_seqlens", bad | st.integers(0, 6)),
    ]:
        flat = inputs[name].view(-1)
        changes = st.dictionaries(st.integers(0, len(flat) - 1), values, max_size=2)
        for place, value in data.draw(changes).items():
            flat[place] = value
    inputs["null_index"] = data.draw(st.integers(-1, 7))
    check_guarded(backend, inputs, outputs=bool(inputs["cu_seqlens"].clamp(0, 5).diff().min() >= 0))


@pytest.mark.parametrize("lengths", [(), (0, 0)])
def test_a_step_of_no_tokens(backend, device, lengths):
    check(backend, make("drafts", device, lengths=lengths))


def test_tokens_with_no_sequence_or_no_pool(backend, device):
    inputs = make("drafts", device, lengths=(2,))
    check_guarded(backend, inputs | {name: inputs[name][:0] for name in ("state", "conv_state")})
    nobody = {name: inputs[name][:0] for name in ("state_indices", "num_accepted_tokens")}
    check_guarded(backend, inputs | nobody | {"cu_seqlens": inputs["cu_seqlens"][:1]})


@any_shape
@pytest.mark.parametrize("size", ["key_dim", "value_dim", "value_heads"])
def test_heads_of_no_size_still_move_the_convolution(backend, device, size):
    check(backend, make(Case((1,), key_dim=8, value_dim=8), device, **{size: 0}))


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("state_indices", (0, 1), 18, r"state_indices must be -1 or in \[0, 18\), got 18"),
        ("state_indices", (slice(2), 3), 1, "state_indices must be free of repeats"),
        ("num_accepted_tokens", 2, 0, r"num_accepted_tokens\[2\] must be from 1 to 4, got 0"),
        ("cu_seqlens", 2, 3, r"cu_seqlens\[2\] must be from 4 to 8, got 3"),
        ("cu_seqlens", slice(1, 3), 5, "the tokens of sequence 0 must be from 0 to 4, got 5"),
    ],
)
def test_the_checked_mode_names_a_bad_value(device, name, place, value, message):
    inputs, step = make("drafts", device), partial(run, "torch")
    with harness.check_indices():
        step(**inputs)
        inputs[name][place] = value
        harness.assert_refused(step, inputs, ValueError, f"^gated_delta_step: {message}")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("state", lambda x: x[..., :-1], "the width of qkv must be 2 \\* H"),
        ("state", lambda x: x.new_zeros(*x.shape[:3], 257), "the head size of state must be at"),
        ("conv_state", lambda x: x[..., :5], "the columns of conv_state must be at least 6, got 5"),
        ("conv_state", lambda x: x.half(), "conv_state must be torch.bfloat16 or torch.float32"),
        ("conv_weight", lambda x: x[:, :3], r"conv_weight must be of shape \[\d+, 4\]"),
        ("state_indices", lambda x: x.repeat(1, 3), "the columns of state_indices must be from 1"),
        ("cu_seqlens", lambda x: None, r"state_indices must be of shape \[8, S\]"),
        ("gate_activation", lambda x: "gelu", "gate_activation must be 'silu' or 'sigmoid'"),
    ],
)
def test_what_does_not_fit_is_refused(device, name, spoil, message):
    inputs = make("drafts", device)
    inputs[name] = spoil(inputs[name])
    errors = (ValueError, TypeError)
    harness.assert_refused(partial(run, None), inputs, errors, f"^gated_delta_step: {message}")
