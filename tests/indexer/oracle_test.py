"""The indexer's prolog computes the contract, rounding for rounding."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels.indexer import cases
from kernels.indexer.inputs import Case, make_inputs
from tests import harness
from tests.indexer import support
from tests.indexer.support import CACHES, assert_prolog_right, prolog_step, run_prolog, with_weights

COUNTS = {f"{count}_tokens": Case(count, heads=1) for count in (1, 16, 17, 65, 128, 129)}
SIZES = {"deepseek": cases.DEEPSEEK, "no_tokens": Case(0), "no_cache": Case(blocks=0)} | COUNTS


@pytest.mark.parametrize("name", SIZES)
def test_a_model_empty_input_and_counts_around_a_tile(name, backend, device):
    assert_prolog_right(make_inputs(SIZES[name], device), backend)


@pytest.mark.backends("cuda", "triton", "torch")
def test_glm5_sizes(backend, device):
    support.skip_if_interpreted(backend)
    assert_prolog_right(make_inputs(cases.GLM5, device), backend)


@pytest.mark.parametrize("name", cases.PATHS)
def test_each_option(name, backend, device):
    if backend == "cuda" and cases.PATHS[name].rope != 64:
        pytest.skip("left to Triton")
    assert_prolog_right(make_inputs(cases.PATHS[name], device), backend)


@support.at_any_size
@pytest.mark.parametrize("name", cases.ODD_SIZES)
def test_sizes_that_fill_no_tile(name, backend, device):
    assert_prolog_right(make_inputs(cases.ODD_SIZES[name], device), backend)


@pytest.mark.parametrize("missing", ["hadamard_q", "hadamard_k"])
def test_one_hadamard_matrix_alone(missing, backend, device):
    assert_prolog_right(with_weights(make_inputs(Case(), device), **{missing: None}), backend)


@support.at_any_size
@pytest.mark.parametrize("tokens", [1023, 1024, 1025, 65537])
def test_many_tokens(tokens, backend, device):
    support.skip_if_interpreted(backend)
    case = Case(tokens, hidden=16, rank=16, heads=2, head_dim=8, rope=4)
    assert_prolog_right(make_inputs(case, device), backend)


@support.at_any_size
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1024, 1025])
def test_aligned_rows_on_both_sides_of_the_largest_tile(tokens, backend, device):
    case = Case(tokens, hidden=64, rank=64, heads=2, head_dim=32, rope=16)
    assert_prolog_right(make_inputs(case, device), backend)


def cases_of(head_dim):
    return st.builds(
        Case,
        tokens=st.integers(0, 40),
        hidden=st.integers(1, 200),
        rank=st.integers(1, 200),
        heads=st.integers(1, 5),
        head_dim=st.just(head_dim),
        rope=st.integers(0, head_dim // 2).map(lambda pairs: 2 * pairs),
        page=st.integers(1, 20),
        blocks=st.none() | st.integers(0, 3),  # too few, so that some slots are out of range
        hadamard=st.sampled_from(["dense", None]),
        norm_dtype=st.sampled_from([torch.bfloat16, torch.float32]),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        is_neox=st.booleans(),
    )


@pytest.mark.backends("triton", "ascend", "torch")
def test_random_calls(backend, device):
    @support.examples(backend, 40)
    @given(case=st.sampled_from([16, 34, 128]).flatmap(cases_of), seed=st.integers(0, 999))
    def check(case, seed):
        assert_prolog_right(make_inputs(case, device, seed), backend)

    check()


# Worked out on paper


def constant_heads(values, device, **options):
    """One token whose key and whose one query, before RoPE, both begin with `values`."""
    inputs = make_inputs(Case(1, heads=1, hadamard=None, **options), device)
    head = torch.zeros(128, device=device)
    head[: len(values)] = torch.tensor(values)
    w = inputs["w"]
    w.ln_gamma.zero_(), w.ln_beta.copy_(head), w.w_qb.fill_(1), w.w_qb_scale.copy_(head[:, None])
    inputs["q_norm"].zero_()[:, 0] = 1
    inputs["q_norm_scale"].fill_(1), inputs["cos"].fill_(1), inputs["sin"].zero_()
    inputs["slots"].zero_()
    return inputs


def assert_both_encode(inputs, backend, codes, scale):
    """`codes` maps the places of the codes that are not 0 to their values."""
    got = run_prolog(inputs, backend)
    for head, its_scale in ((got.q, got.q_scale), (got.k_cache, got.k_scale_cache)):
        row = head.flatten()[:128].tolist()
        assert {place: code for place, code in enumerate(row) if code} == codes
        assert its_scale.flatten()[0].item() == torch.tensor(scale).half().item()


TURNS = [(True, 0, {32: 127}), (True, 32, {0: -127}), (False, 0, {1: 127}), (False, 1, {0: -127})]


@pytest.mark.parametrize(("is_neox", "source", "codes"), [*TURNS, (True, 64, {64: 127})])
def test_a_quarter_turn_moves_only_the_values_within_rope(is_neox, source, codes, backend, device):
    inputs = constant_heads([0.0] * source + [1.0], device, is_neox=is_neox)
    inputs["cos"].zero_(), inputs["sin"].fill_(1)
    assert_both_encode(inputs, backend, codes, 1 / 127)


def test_the_hadamard_matrix_is_on_the_right(backend, device):
    shift = torch.eye(128, dtype=torch.bfloat16, device=device).roll(5, dims=1)
    inputs = with_weights(constant_heads([-2.0], device), hadamard_q=shift, hadamard_k=shift)
    assert_both_encode(inputs, backend, {5: -127}, 2 / 127)


def test_codes_round_half_to_even(backend, device):
    inputs = constant_heads([127.0, 0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 0.75, -126.5], device)
    assert_both_encode(inputs, backend, {0: 127, 2: 2, 3: 2, 5: -2, 6: -2, 7: 1, 8: -126}, 1.0)


@pytest.mark.parametrize(
    ("values", "codes", "scale"),
    [([], {}, 0.0), ([2.0**40, -(2.0**38)], {0: 127, 1: -32}, 65504), ([2.0**-60], {0: 127}, 0.0)],
    ids=["a zero row", "past fp16 it saturates", "below fp16 it leaves the codes"],
)
def test_a_scale_at_the_ends_of_its_range(values, codes, scale, backend, device):
    assert_both_encode(constant_heads(values, device), backend, codes, scale)


def test_head_weights_are_rounded_before_they_are_scaled(backend, device):
    inputs = make_inputs(Case(1), device)
    inputs["x"].zero_()[0, :2] = 1
    inputs["w"].w_proj[:2] = torch.tensor([[256, -256], [1, -3]])  # 257 and -259 are ties in bf16
    assert run_prolog(inputs, backend).head_weights.tolist() == [[256 / 16, -260 / 16]]


# Numerical extremes


def test_the_int8_product_is_exact_past_fp32(backend, device):
    """Partial sums pass 2^24 and then cancel, but for the last term."""
    inputs = constant_heads([1.0], device, rank=2560)
    inputs["q_norm"].fill_(127)[:, -2:] = torch.tensor([0, 1])
    w_qb = inputs["w"].w_qb
    w_qb[:1279], w_qb[1279:-2] = 127, -127
    assert_both_encode(inputs, backend, {0: 127}, 1 / 127)


def test_the_norm_survives_a_large_mean(backend, inputs):
    """The mean of the squares less the square of the mean would lose the variance."""
    wk = inputs["w"].wk
    inputs["x"].sign_()[:, 0] = 1
    wk.sign_()[0] = 32768
    assert_prolog_right(inputs, backend)


@pytest.mark.parametrize("size", [0.0, 2.0**-12, 2.0**8])
def test_eps_decides_small_keys_alone(size, backend, inputs):
    inputs["x"] *= size
    assert_prolog_right(inputs, backend)


def test_a_key_of_zeros_needs_no_eps(backend, inputs):
    inputs["x"].zero_()
    harness.assert_same_bits(run_prolog(inputs | {"eps": 0}, backend), run_prolog(inputs, backend))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_padded_token_of_nan_touches_no_other(poison, backend, inputs):
    inputs["slots"][2] = -1
    clean = run_prolog(inputs, backend)
    for name in ("x", "q_norm_scale", "cos", "sin"):
        inputs[name][2] = poison
    got, others = run_prolog(inputs, backend), [0, 1, 3, 4]
    harness.assert_same_bits([x[others] for x in got[:3]], [x[others] for x in clean[:3]])
    harness.assert_same_bits(got[3:], clean[3:])


# Padding, empty input and views


@pytest.mark.parametrize(
    ("dtype", "stray"),
    [(torch.int32, -1), (torch.int32, 32), (torch.int32, -(2**31)), (torch.int64, 2**32 + 1)],
)
def test_a_slot_out_of_range_stores_nothing(dtype, stray, backend, device):
    inputs, guards = make_inputs(Case(3), device), harness.Guards()
    inputs["slots"] = torch.tensor([2, stray, 0], dtype=dtype, device=device)
    expected, before = assert_prolog_right(inputs, backend), inputs["k_cache"]
    inputs |= {name: guards.place(inputs[name], written=True) for name in CACHES}
    prolog_step(backend)(**inputs)
    guards.assert_intact()
    harness.assert_same_bits([inputs[name] for name in CACHES], expected[3:])
    assert (inputs["k_cache"] != before).any(-1).flatten().nonzero()[:, 0].tolist() == [0, 2]


@support.at_any_size
@pytest.mark.parametrize("size", ["hidden", "rank", "heads", "head_dim", "rope", "page"])
def test_the_models_sizes_and_the_page_may_be_zero(size, backend, device):
    case = replace(Case(rope=0, blocks=2), **{size: 0})
    assert_prolog_right(make_inputs(case, device), backend)


def test_codes_and_scales_may_share_a_page(backend, inputs):
    """As engines keep them: each block holds its codes, then its scales."""
    expected = run_prolog(inputs, backend)
    pool = torch.cat([inputs[name].flatten(1).view(torch.int8) for name in CACHES], dim=1)
    codes, scales = pool.split([16 * 128, 16 * 2], dim=1)
    caches = codes.unflatten(1, (16, 1, 128)), scales.view(torch.float16)[..., None, None]
    prolog_step(backend)(**inputs | dict(zip(CACHES, caches, strict=True)))
    harness.assert_same_bits(caches, expected[3:])


def test_any_split_of_a_batch_fills_the_same_cache(backend, device):
    """Whole numbers keep the order of the sums from mattering."""
    inputs = make_inputs(Case(7, hadamard=None), device)
    inputs["x"].sign_(), inputs["w"].wk.sign_(), inputs["w"].w_proj.sign_()
    expected = run_prolog(inputs, backend)
    pieces = [slice(0, 1), slice(1, 1), slice(1, 7)]
    parts = [prolog_step(backend)(**support.some_tokens(inputs, piece)) for piece in pieces]
    joined = map(torch.cat, zip(*parts, strict=True))
    harness.assert_same_bits([*joined, *(inputs[name] for name in CACHES)], expected)
