"""Kimi delta attention against its definition in fp64."""

import copy

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import tilewright
from kernels.gated_delta_rule import kda_reference, reference
from kernels.gated_delta_rule.cases import for_reference
from kernels.gated_delta_rule.kda_cases import PATHS
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.kda_support import BACKENDS, check, make, run
from tests.gated_delta_rule.support import BF16, FP16, FP32, INF, NAN
from tilewright.ops.gated_delta_rule.kda import api, cuda

pytestmark = pytest.mark.backends(*BACKENDS)

TWO_CHUNKS = (200,) if harness.ON_GPU else (70,)


def test_with_equal_channels_the_oracle_is_the_delta_rules(device):
    inputs = for_reference(support.make("plain", device, value_heads=1))
    g = inputs["g"][..., None].expand_as(inputs["q"])
    expected = reference.gated_delta_rule(**inputs, rule=reference.chunk_by_chunk)
    torch.testing.assert_close(kda_reference.kda(**inputs | {"g": g}), expected)


@pytest.mark.parametrize("path", ["plain", "engine", "decode_fp16"])
def test_the_oracle_in_chunks_is_the_definition(path, device):
    inputs = for_reference(make(path, device))
    in_chunks = kda_reference.kda(**inputs, rule=kda_reference.chunk_by_chunk)
    torch.testing.assert_close(in_chunks, kda_reference.kda(**inputs))


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", PATHS)
def test_every_path(backend, device, path):
    check(backend, make(path, device))


@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("pool", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("path", ["engine", "decode_engine"])
@pytest.mark.backends("cuda")
def test_every_pool(backend, device, path, pool, v_first):
    changes = {"state_dtype": pool, "v_first": v_first, "lower_bound": None}
    check(backend, make(path, device, heads=3, **changes))


@pytest.mark.gpu
@pytest.mark.sanitizer
def test_a_block_runs_on_through_many_sequences_and_padding(backend, device):
    inputs = make("engine", device, lengths=(130, 260, 0, 65, 1, 64), heads=34)
    check(backend, support.planned(support.with_padding(inputs, sequence=3)))


@pytest.mark.gpu
def test_a_thousand_sequences(backend, device):
    check(backend, make("engine", device, lengths=(1, 0, 0, 2) * 260 + (130,)))


@pytest.mark.sanitizer
@pytest.mark.parametrize("bounds", [[3, 10, 12], [-5, 10, 2**40], [80, 90, 100], [7]], ids=str)
def test_bounds_are_clamped_and_tokens_outside_them_get_zeros(backend, device, bounds):
    inputs = make("plain", device, lengths=(80, 0), state=None)
    inputs["cu_seqlens"] = torch.tensor(bounds, device=device)
    for name in support.PER_TOKEN:
        inputs[name][:, : max(bounds[0], 0)] = inputs[name][:, min(bounds[-1], 80) :] = NAN
    check(backend, inputs | {"out": torch.full_like(inputs["v"], NAN)})


@pytest.mark.parametrize("length", [1e-6, 1e6])
def test_keys_of_any_length_and_keys_of_zeros(backend, device, length):
    inputs = make("plain", device, lengths=TWO_CHUNKS)
    inputs["k"] *= length
    inputs["k"][:, ::7] = 0
    inputs["beta"] /= length**2
    inputs["initial_state"] /= length
    check(backend, inputs)


def test_keys_that_are_nearly_the_same(backend, device):
    """The triangular system is then far from the identity."""
    inputs = make("engine", device, lengths=TWO_CHUNKS)
    inputs["k"].copy_(inputs["k"][:, :1] + 0.02 * inputs["k"])
    inputs["g"] -= 3
    check(backend, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("path", ["plain", "engine", "fp16"])
def test_long_sequences(backend, device, path):
    check(backend, support.planned(make(path, device, lengths=(4099, 0, 777, 64, 1), heads=4)))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_the_steepest_gates_beside_gentle_ones(backend, device, dtype):
    inputs = make("plain", device, lengths=TWO_CHUNKS, dtype=dtype)
    g = inputs["g"]
    g[..., 0::4] = -100
    g[:, 3::11, :, 1::4] = -1e30
    g[:, 32, :, 2::8] = -INF
    check(backend, inputs)


@pytest.mark.parametrize("bound", [-5.0, -5.6, -200.0])
def test_gates_that_sit_on_their_lower_bound(backend, device, bound):
    """At -5 the kernel's factors are as large as they get. At -5.6 they would overflow."""
    inputs = make("engine", device, lengths=(64,), lower_bound=bound)
    inputs["g"][..., ::2] = 1e4
    inputs["g"][:, ::5, :, 1::4] = -1e4
    check(backend, inputs)


@pytest.mark.parametrize(("keys", "values", "state"), [(2e-4, 1, 1e6), (200, 1e-2, 1e-7)])
def test_fp16_needs_only_its_inputs_and_outputs_in_range(backend, device, keys, values, state):
    inputs = make("plain", device, lengths=TWO_CHUNKS, dtype=FP16)
    inputs["k"] *= keys
    inputs["beta"] /= keys**2
    inputs["v"] *= values
    inputs["initial_state"] *= state
    check(backend, inputs | {"scale": keys / values})


@pytest.mark.parametrize("path", ["engine", "decode_engine"])
def test_padding_may_hold_nan_and_out_may_be_v(backend, device, path):
    inputs = support.with_padding(make(path, device, lengths=(2, 2, 2)), sequence=1)
    in_place = copy.deepcopy(inputs)
    o, _ = check(backend, inputs)
    run(backend, **in_place, out=in_place["v"])
    harness.assert_same_bits(in_place["v"], o)


@pytest.mark.parametrize("sizes", [{"lengths": ()}, {"lengths": (0,)}, {"heads": 0}], ids=str)
@pytest.mark.parametrize("path", ["engine", "decode_engine"])
def test_sizes_of_zero(backend, device, path, sizes):
    check(backend, make(path, device, **sizes))


@pytest.mark.parametrize("bounds", [[0, 2], [0, 1, 4, 90, 95]], ids=["fewer", "more"])
def test_a_replay_serves_what_the_capture_and_the_update_share(backend, device, bounds):
    inputs = make("plain", device, lengths=(3, 4))
    plan = tilewright.GatedDeltaPlan(4, 100, device)
    plan.update(inputs.pop("cu_seqlens").tolist())
    captured = copy.copy(plan)  # its views, which are all that a graph keeps
    plan.update(bounds)
    o, final = run(backend, **inputs, plan=captured, out=torch.full_like(inputs["v"], NAN))

    shared = len(bounds[:3]) - 1
    inputs["initial_state"] = inputs["initial_state"][:shared]
    expected = run(backend, **inputs, cu_seqlens=torch.tensor(bounds[:3], device=device))
    torch.testing.assert_close((o, final[:shared]), expected)
    assert not final[shared:].any()


@pytest.mark.backends("cuda", "triton")
def test_a_sequence_has_the_same_bits_alone_and_in_a_batch(backend, device):
    inputs = make("engine", device, lengths=(5, *TWO_CHUNKS))
    alone = support.some_tokens(copy.deepcopy(inputs), slice(5, None))
    alone |= {"cu_seqlens": None, "state_indices": inputs["state_indices"][1:]}
    o, final = run(backend, **support.planned(inputs))
    harness.assert_same_bits(run(backend, **alone), (o[:, 5:], final[1:]))


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("short", [2, 200], ids=["split", "whole"])
def test_records_that_are_prepared_ahead_give_the_same_bits(backend, device, short):
    """A sequence counts as long beside short ones, and not beside a much longer one."""
    inputs = make("engine", device, lengths=(1000, *[3] * short, 80000), heads=2)
    bounds, indices = inputs["cu_seqlens"], inputs["state_indices"]
    fewer = support.some_tokens(copy.deepcopy(inputs), slice(bounds[-2]))
    o, final = check(backend, fewer | {"cu_seqlens": bounds[:-1], "state_indices": indices[:-1]})
    all_o, all_final = run(backend, **inputs)
    harness.assert_same_bits((all_o[:, : bounds[-2]], all_final[:-1]), (o, final))


def assert_same_bits_in_one_block(inputs, monkeypatch):
    """Two blocks share each head of so small a call, unless the GPU has no SM to spare."""
    unsplit = copy.deepcopy(inputs)
    shared = check("cuda", inputs)
    monkeypatch.setattr(cuda, "count_sms", lambda device: 1)
    monkeypatch.setattr(api.CHUNK, "_launches", {})
    whole = run("cuda", **unsplit, out=unsplit["v"])
    harness.assert_same_bits(whole, shared)
    harness.assert_same_bits(unsplit.get("initial_state"), inputs.get("initial_state"))


@pytest.mark.sanitizer
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("path", ["plain", "engine", "bare", "dense"])
def test_one_block_gives_the_bits_of_two(backend, device, path, monkeypatch):
    assert_same_bits_in_one_block(make(path, device), monkeypatch)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("v_first", [False, True])
@pytest.mark.parametrize("pool", [BF16, FP16, FP32], ids=str)
def test_that_holds_for_every_pool_and_length(backend, device, pool, v_first, monkeypatch):
    changes = {"state_dtype": pool, "v_first": v_first, "lower_bound": None}
    inputs = make("engine", device, lengths=(1, 64, 0, 100, 300, 1000), heads=2, **changes)
    assert_same_bits_in_one_block(inputs, monkeypatch)


@pytest.mark.backends("cuda")
def test_a_split_sequence_beside_whole_ones(backend, device):
    """Its heads fill over half of the GPU, so only the long one is split."""
    check(backend, make("engine", device, lengths=(70, 1500, 0, 3), heads=20))


@pytest.mark.parametrize(
    ("tokens", "heads", "splits"), [(1, 66, 2), (1, 67, 1), (8192, 67, 2), (8192, 96, 1)]
)
def test_two_blocks_share_a_head_where_sms_are_to_spare(tokens, heads, splits):
    schedule = cuda.choose(tokens, 1, heads, longest=tokens, is_dense=True, num_sms=132)
    assert (schedule.splits, schedule.blocks) == (splits, splits * heads)


@pytest.mark.backends("triton", "torch")
@hypothesis.settings(max_examples=20 if harness.ON_GPU else 4)
@hypothesis.given(
    lengths=st.lists(st.integers(0, 80), min_size=1, max_size=2).map(tuple),
    key_dim=st.integers(8, 40),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    state_dtype=st.sampled_from([BF16, FP16, FP32]),
    v_first=st.booleans(),
    lower_bound=st.none() | st.floats(-20, -0.1),
)
def test_any_prefill(backend, device, **changes):
    check(backend, make("engine", device, value_dim=16, **changes))


@pytest.mark.backends("cuda")
def test_cuda_says_why_it_leaves_an_fp16_prefill(backend, device):
    with pytest.raises(ValueError, match="its prefill takes only bf16"):
        run(backend, **make("fp16", device))


@pytest.mark.backends("torch")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: {"g": x["beta"]}, "g must be of shape"),
        (lambda x: {"dt_bias": x["A_log"]}, "dt_bias must be of shape"),
        (lambda x: {"dt_bias": None}, "dt_bias must be given with A_log"),
        (lambda x: {"v": x["v"].repeat(1, 1, 2, 1)}, "the heads of v must be the 1 of q"),
        (lambda x: {"lower_bound": 0.0}, "lower_bound must be negative"),
        (lambda x: {"lower_bound": -INF}, "lower_bound must be finite"),
        (lambda x: {"A_log": None, "dt_bias": None}, "A_log must be given with lower_bound"),
        (lambda x: {"group": object()}, "group must be None"),
    ],
)
def test_bad_input_is_refused(backend, device, spoil, message):
    inputs = make("engine", device, lengths=(2,))
    with pytest.raises(ValueError, match=f"^chunk_kda: {message}"):
        run(backend, **inputs | spoil(inputs))
