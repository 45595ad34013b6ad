"""The results of the gated delta rule, on every back end, against the oracle."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright
from kernels.gated_delta_rule import cases
from kernels.gated_delta_rule.cases import PATHS, RAW, SHAPES, Case, decoding
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, FP16, check, check_guarded, make, planned

# Against the oracle


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", PATHS)
def test_every_path(step, device, path):
    check_guarded(step, support.with_padding(make(path, device)), "fused")


@support.at_scale
@pytest.mark.parametrize("path", PATHS)
def test_every_path_in_the_other_dtype_with_a_plan(step, device, path):
    dtype = BF16 if PATHS[path].dtype == FP16 else FP16
    check(step, planned(make(path, device, dtype=dtype)))


@support.any_shape
@pytest.mark.parametrize("shape", SHAPES)
def test_other_shapes(step, device, shape):
    check_guarded(step, support.with_padding(make(SHAPES[shape], device)))


@support.at_scale
@support.half_dtypes
def test_lengths_on_both_sides_of_a_chunk(step, device, dtype):
    lengths = (1, 2, 15, 17, 63, 64, 65, 127, 128, 129, 192, 257, 0, 320)
    check_guarded(step, planned(make(Case(lengths, dtype=dtype), device)))


@pytest.mark.parametrize("tokens", range(1, 9))
@support.at_scale
def test_each_length_of_a_decode_step(step, device, tokens):
    case = decoding(5, tokens, heads=2, value_heads=8, state="pool", v_first=tokens % 2 == 0, **RAW)
    check_guarded(step, support.with_padding(make(case, device), sequence=1))


@st.composite
def random_cases(draw, interpreted, any_sizes):
    max_count = 2 if interpreted else 5
    decode, packed = draw(st.sampled_from([(False, True), (False, False), (True, False)]))
    length = st.integers(1, 8) if decode else st.integers(0, 70 * (max_count - 1))
    lengths = draw(st.lists(length, min_size=1, max_size=max_count))
    heads = draw(st.integers(1, max_count - 1))
    needs_state = decode or lengths[0] < 8  # or the few outputs may all be near 0 by chance
    size = st.integers(8, 32 if interpreted else 64) if any_sizes else st.just(128)
    return Case(
        tuple(lengths if packed else lengths[:1] * len(lengths)),
        packed=packed,
        decode=decode,
        heads=heads,
        value_heads=heads * draw(st.integers(1, max_count)),
        key_dim=draw(size),
        value_dim=draw(size),
        dtype=draw(st.sampled_from([BF16, FP16])),
        narrow=tuple(draw(st.sets(st.sampled_from(["g", "beta", "A_log", "dt_bias"])))),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        state=draw(st.sampled_from(["given", "pool"] + [None] * (not needs_state))),
        state_dtype=draw(st.sampled_from([support.FP32, BF16])),
        decay=draw(st.sampled_from([0.1, 1.0, 1e-3])),
        **{name: draw(st.booleans()) for name in ("v_first", "final", *RAW)},
    )


def test_random_calls(step, device, interpreted):
    @settings(max_examples=8 if interpreted else 16)
    @given(random_cases(interpreted, any_sizes=not harness.ON_GPU), st.booleans())
    def random_call(case, with_plan):
        inputs = make(case, device)
        check(step, planned(inputs) if with_plan else inputs)

    random_call()


# Work that is split, and put together again


@support.at_scale
@pytest.mark.parametrize(
    ("sequences", "value_heads"),
    [(1, 16), (1, 17), (3, 11), (2, 17), (3, 22), pytest.param(4, 17, marks=pytest.mark.sanitizer)],
)
def test_counts_of_heads_around_those_that_fill_a_gpu(step, device, sequences, value_heads):
    case = Case((130, 7, 64, 0)[:sequences], value_heads=value_heads, state="pool", **RAW)
    check_guarded(step, planned(make(case, device)))


@support.at_scale
@support.half_dtypes
def test_more_heads_than_a_gpu_runs_at_once(step, device, dtype):
    case = Case((3, 200, 0, 65, 129, 64, 300), heads=16, value_heads=48, dtype=dtype, v_first=True)
    check(step, planned(make(case, device)))


@support.at_scale
@pytest.mark.sanitizer
def test_a_block_runs_on_from_one_long_sequence_into_the_next(step, device):
    case = Case((130, 129, 70, 65), value_heads=34, state="pool")
    inputs = make(case, device)
    inputs["state_indices"][1] = -1
    check(step, planned(inputs))


FAR = {"beta_shift": -4.0}  # with little decay, the initial state still shows at the end
LONG = {
    "2047": Case((2047,), decay=1e-3, **FAR),
    "2048_dense": Case((2048, 2048), packed=False, decay=0.0, state=None, **FAR),
    "4096_fp16": Case((4096,), dtype=FP16, decay=0.0, v_first=True, **FAR),
    "4097_fast_decay": Case((4097,), heads=2, value_heads=8, decay=1.0),
    "8200_no_decay": Case((8200,), decay=0.0),
    "12288_no_decay": Case((12288, 12288), packed=False, value_heads=1, decay=0.0, **FAR),
    "12300_engine": replace(PATHS["engine"], lengths=(12300,), decay=1e-4, **FAR),
    "mixed_fp16": replace(PATHS["engine_fp16"], lengths=(5, 12289, 0, 4200, 64), decay=1e-3, **FAR),
    "many_heads": Case((4200, 100, 2500), heads=4, value_heads=16, decay=1e-3, **FAR),
}


@support.at_scale
@pytest.mark.parametrize("name", LONG)
def test_long_sequences_keep_their_far_past(step, backend, device, name):
    inputs = make(LONG[name], device)
    expected = support.oracle(inputs)
    ways = [(False, planned(inputs))]
    if backend != "ascend":  # which never splits a sequence, and whose simulator is slow
        ways += [(False, inputs), (True, planned(inputs))]
    for invariant, call in ways:
        with harness.batch_invariant(invariant):
            after = harness.outcome(step, call)
        results = after.pop("returned")
        support.assert_right(call, after, *results, expected)


@pytest.mark.sanitizer
@support.at_scale
@pytest.mark.parametrize(("length", "invariant"), [(2900, False), (10300, True)])
def test_a_long_sequence_beside_padding(step, device, length, invariant):
    inputs = make("engine", device, lengths=(3, length, 70), value_heads=1, final=True, decay=1e-3)
    with harness.batch_invariant(invariant):
        check_guarded(step, support.with_padding(inputs))


@support.at_scale
def test_long_padding_and_a_long_gap_get_zeros(step, device):
    inputs = support.with_padding(make("engine", device, lengths=(4500, 9000), final=True))
    check_guarded(step, inputs)
    inputs["cu_seqlens"][2] = 4600
    check_guarded(step, inputs)


def test_prefill_in_two_calls_and_then_decode_equals_one_pass(step, device):
    inputs = make("engine", device, lengths=(80,), packed=False)
    whole, final = support.oracle(inputs)
    pool, outputs = inputs["initial_state"], []
    for tokens in (slice(0, 7), slice(7, 77)):
        outputs.append(step(**support.some_tokens(inputs, tokens))[0])
    del inputs["initial_state"], inputs["output_final_state"]
    for tokens in (slice(77, 78), slice(78, 80)):
        outputs.append(step(**support.some_tokens(inputs, tokens), state=pool)[0])
    tolerance = cases.PREFILL_TOLERANCE[BF16]
    support.assert_close(torch.cat(outputs, dim=1), whole, tolerance)
    support.assert_close(pool[inputs["state_indices"]], final, tolerance, axes=2)


# Conventions, worked out on paper


def zeroed(inputs):
    for name in (*support.PER_TOKEN, support.state_name(inputs)):
        inputs[name].zero_()
    return inputs


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("v_first", [False, True])
def test_one_hot_heads(step, device, decode, v_first):
    """Key head h has k = q = e(h + 1), and every state starts with 8 at (1, 5).

    With a decay of 1/2, beta 1/2 and v = 2 e5, heads 0 and 1 hold 4 + (2 - 4) / 2 = 3 there, and
    heads 2 and 3 keep 4 there and gain 1 at (2, 5).
    """
    case = Case((1,), packed=False, decode=decode, heads=2, value_heads=4, v_first=v_first)
    inputs = zeroed(make(case, device))
    start = inputs[support.state_name(inputs)]
    for name in "qk":
        inputs[name][0, 0, 0, 1] = inputs[name][0, 0, 1, 2] = 1
    inputs["v"][..., 5] = 2
    inputs["g"].fill_(math.log(0.5))
    inputs["beta"].fill_(0.5)
    (start.mT if v_first else start)[..., 1, 5] = 8

    o, final = step(**inputs, scale=2)
    states = start if decode else final
    states = states.mT if v_first else states
    right_o, right_states = torch.zeros_like(o), torch.zeros_like(states)
    right_o[0, 0, :2, 5], right_o[0, 0, 2:, 5] = 6, 2
    right_states[0, :2, 1, 5], right_states[0, 2:, 1, 5], right_states[0, 2:, 2, 5] = 3, 4, 1
    harness.assert_within(o, right_o, 1e-3 * right_o)
    harness.assert_within(states, right_states, 1e-3 * right_states)


def test_arguments_go_in_the_order_of_flash_linear_attention(backend, device):
    inputs = make(Case((5,), packed=False, l2_norm=True), device) | {"scale": -0.7}
    arguments = [inputs[name] for name in (*support.PER_TOKEN, "scale", "initial_state")]
    results = tilewright.chunk_gated_delta_rule(*arguments, True, True, backend=backend)
    support.assert_right(inputs, inputs, *results)


# Numerical extremes


def extreme(device, decode=False, **fields):
    lengths = (8 if decode else 140,)
    return make(Case(lengths, packed=False, decode=decode, value_heads=1, **fields), device)


@support.either_op
def test_a_strong_decay_leaves_half_of_each_value(step, device, decode):
    inputs = extreme(device, decode)
    for name in "qk":
        inputs[name].zero_()[..., 0] = 1
    inputs["g"].fill_(-30)
    inputs["beta"].fill_(0.5)
    harness.assert_within(step(**inputs, scale=1.0)[0], inputs["v"] / 2, 1e-9)


@support.either_op
@pytest.mark.parametrize("gate", [-1e4, -1e30, -support.INF])
def test_one_huge_gate_among_small_ones(step, device, decode, gate):
    inputs = extreme(device, decode, dtype=FP16)
    inputs["g"].fill_(-0.01)[:, 3::97] = gate
    check(step, inputs)


@support.any_shape
def test_small_gates_after_many_large_ones_keep_fp32_precision(step, device):
    inputs = extreme(device, dtype=support.FP32, key_dim=24, value_dim=16)
    inputs["g"].fill_(-0.0123)[:, :40] = -111.1
    check(step, inputs)


@support.either_op
def test_raw_gates_far_from_zero(step, device, decode):
    inputs = extreme(device, decode, **RAW)
    raw = torch.tensor([-1e4, -100, 100, 25, -20, 1e4, 0, -5], device=device)
    inputs["g"][0, :8, 0], inputs["beta"][0, :8, 0] = raw, raw.flip(0)
    check(step, inputs)


@support.half_dtypes
@pytest.mark.parametrize(("noise", "beta"), [(0.0, 1.0), (0.3, 0.9), (0.1, 0.1)])
def test_correlated_keys_with_no_decay(step, device, dtype, noise, beta):
    """Terms then cancel, and roundings weigh more. An unstable solve is off by far more still."""
    inputs = extreme(device, dtype=dtype, decay=0.0)
    keys = inputs["k"][:, :1].float() + noise * inputs["k"].float()
    inputs["q"] = inputs["k"] = torch.nn.functional.normalize(keys, dim=-1).to(dtype)
    inputs["beta"].fill_(beta)
    o, final = step(**inputs)
    right_o, right_final = support.oracle(inputs)
    support.assert_close(o, right_o, 6 * cases.PREFILL_TOLERANCE[dtype])
    support.assert_close(final, right_final, 6 * cases.PREFILL_TOLERANCE[dtype], axes=2)


@support.either_op
def test_beta_up_to_two(step, device, decode):
    inputs = extreme(device, decode)
    inputs["beta"] *= 2
    check(step, inputs)


@support.either_op
@support.half_dtypes
def test_the_norm_of_zero_tiny_and_huge_rows(step, device, decode, dtype):
    inputs = extreme(device, decode, dtype=dtype)
    for shift, name in enumerate("qk"):
        for token, size in enumerate([0, 1e-3, 3e3], start=1 + shift):
            inputs[name][:, token] *= size
    check(step, inputs | {"use_qk_l2norm_in_kernel": True})


@support.either_op
def test_no_gate_and_no_beta_keep_the_bits_of_the_state(step, device, decode):
    inputs = extreme(device, decode, decay=0.0)
    inputs["beta"].zero_()
    start = inputs[support.state_name(inputs)].clone()
    _, final = check(step, inputs)
    harness.assert_same_bits(inputs["state"] if decode else final, start)


def test_nan_stays_in_its_own_sequence(step, device):
    inputs = make("plain", device, lengths=(5, 3, 66), value_heads=1)
    clean_o, clean_final = step(**inputs)
    for name in support.PER_TOKEN:
        inputs[name][0, 5:8] = support.NAN
    inputs["initial_state"][1] = support.NAN
    o, final = step(**inputs)
    assert o[0, 5:8].isnan().all()
    for tokens, sequence in ((slice(0, 5), 0), (slice(8, None), 2)):
        clean = [clean_o[0, tokens], clean_final[sequence]]
        harness.assert_same_bits([o[0, tokens], final[sequence]], clean)


@pytest.mark.backends("torch", "triton", "cuda")
@support.both_ops
def test_a_pool_in_fp16(step, device, path):
    check(step, make(path, device, state_dtype=FP16))
