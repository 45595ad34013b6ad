"""The values of QK-norm + RoPE and of the cache write, on every back end."""

import itertools
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright
from kernels.qknorm_rope import cases, reference
from kernels.qknorm_rope.cases import PATHS, Case, make_inputs, some_tokens
from tests import harness
from tests.qknorm_rope import support
from tests.qknorm_rope.support import BF16, FP16, NAN, ROTATE, STORE, check, check_guarded

SAMPLED = 12 if harness.ON_GPU else 6


def with_padding(inputs):
    """Token 1 has no position and holds NaN, and token 2 has no slot."""
    inputs["positions"][..., 1] = -1
    inputs["q"][1] = inputs["k"][1] = NAN
    if "slots" in inputs:
        inputs["slots"][2] = -1
    return inputs


# Against the oracle


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", PATHS)
def test_every_path(step, device, path):
    case = replace(PATHS[path], tokens=4, q_heads=9, k_heads=3)
    check_guarded(step, with_padding(make_inputs(case, device)))


@support.at_scale
@pytest.mark.parametrize("path", PATHS)
def test_every_path_however_heads_are_dealt_to_warps(step, device, path):
    for exponent in (17, 19, 20, 21, 23, 24) if harness.ON_GPU else (15,):
        check(step, with_padding(make_inputs(support.of_size(PATHS[path], 2**exponent), device)))


@support.at_scale
@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["qwen3", "flux", "store_fp16", "store_fp8_mrope", "store_d70"])
def test_a_large_call_writes_nothing_stray(step, device, path):
    case = support.of_size(PATHS[path], 2**22 if harness.ON_GPU else 2**15)
    check_guarded(step, with_padding(make_inputs(case, device)))


def assert_near_unfused(before, after):
    """A separate norm and RoPE round twice, and we round once: three half steps of bf16 in all."""
    is_neox, table = before["is_neox"], before["cos_sin_cache"]
    cos, sin = table[before["positions"].long(), None].chunk(2, dim=-1)
    for name in "qk":
        x, weight = before[name].float(), before[f"{name}_weight"].float()
        normed = torch.rms_norm(x, weight.shape, weight, before["eps"]).to(BF16).float()
        unfused = reference.rope(normed, cos, sin, is_neox).to(BF16)
        bound = 3.1 * 2**-8 * cases.spread(normed.abs(), cos, sin, is_neox)
        harness.assert_within(after[name], unfused, bound)


@pytest.mark.parametrize(
    "case",
    [Case(*fields) for fields in harness.sample(map(astuple, cases.SGLANG_CASES), SAMPLED)],
    ids=lambda c: f"{c.q_heads}x{c.head_dim}-{c.rope_dim}-neox{c.is_neox:d}-{c.index_dtype}",
)
def test_sglang_grid(step, device, interpreted, case):
    """Calls lie side by side in batches of about 4,100 tokens, which share a run of the oracle."""
    max_tokens = 4097 if harness.ON_GPU else 2 if interpreted else 33
    counts = [count for count in cases.SGLANG_TOKENS if count <= max_tokens]
    for batch in filter(None, (counts[:21], counts[21:23], counts[23:24], counts[24:])):
        before = make_inputs(replace(case, tokens=sum(batch)), device)
        after = before | {name: before[name].clone() for name in "qk"}
        for start, end in itertools.pairwise([0, *itertools.accumulate(batch)]):
            step(**some_tokens(after, slice(start, end)))
        support.assert_right(before, after)
        assert_near_unfused(before, after)


@support.at_scale
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rope_dim", [64, 96])
def test_partial_rotation_around_512_tokens(step, device, rope_dim, is_neox):
    for tokens in (1, 511, 512, 513):
        check(step, make_inputs(Case(tokens, 8, 2, 128, rope_dim, is_neox), device))


@harness.cuda_kernels
@pytest.mark.parametrize("is_neox", [True, False])
def test_every_head_size_that_is_a_multiple_of_8(step, device, is_neox):
    for size in range(8, 513, 8):
        rope_dim = max(8, size // 32 * 16) if size % 3 else size
        case = replace(STORE, head_dim=size, rope_dim=rope_dim, is_neox=is_neox)
        check(step, make_inputs(case, device))


@st.composite
def variations(draw, case, max_tokens):
    """`case` with other sizes and options, of those that Triton takes at run time."""
    unit = draw(st.sampled_from([2, 8, 16]))
    units = draw(st.integers(1 if case.head_dim == 64 else 256 // unit + 1, case.head_dim // unit))
    frequencies = draw(st.integers(0, units)) * unit // 2
    low, high = sorted(draw(st.integers(0, frequencies)) for _ in range(2))
    section = draw(st.sampled_from([None, (low, high - low, frequencies - high)]))
    return replace(
        case,
        tokens=draw(st.integers(1, max_tokens)),
        q_heads=draw(st.integers(1, 2 * max_tokens)),
        k_heads=draw(st.integers(1, max_tokens)),
        head_dim=units * unit,
        rope_dim=2 * frequencies,
        eps=draw(st.sampled_from([1e-6, 0.0, 0.5])),
        weight_offset=draw(st.sampled_from([0.0, 1.0])),
        round_norm=draw(st.booleans()),
        mrope_section=section,
        mrope_interleaved=section is not None and draw(st.booleans()),
        block_size=draw(st.integers(1, 5)),
    )


@pytest.mark.parametrize(
    "case",
    [
        replace(PATHS["d64_fp16"], cache_dtype=FP16),
        replace(PATHS["store_fp8"], head_dim=64),
        PATHS["d512_fp16"],
        replace(STORE, head_dim=512, is_neox=False),
    ],
    ids=["narrow_pairs", "narrow_halves_fp8", "wide_halves", "wide_pairs"],
)
@settings(max_examples=20 if harness.ON_GPU else 8)
@given(data=st.data())
def test_any_sizes_options_layout_and_padding(step, device, interpreted, case, data):
    inputs = make_inputs(data.draw(variations(case, 2 if interpreted else 20)), device)
    for name in ("positions", "slots"):
        if name in inputs and data.draw(st.booleans()):
            inputs[name].view(-1)[data.draw(st.integers(0, inputs[name].numel() - 1))] = -1
    layout = data.draw(st.just("compact") | st.sampled_from(harness.LAYOUTS))
    check_guarded(step, inputs, layout)


@pytest.mark.parametrize("fault", ["no eps", "mean over D - 1", "extra rounding", "truncation"])
def test_the_check_fails_a_slightly_wrong_kernel(device, fault):
    def wrong_step(**inputs):
        changes = {"no eps": {"eps": 0.0}, "extra rounding": {"round_norm": True}}
        q, k = reference.qknorm_rope(**inputs | changes.get(fault, {}))
        if fault == "mean over D - 1":
            q *= (127 / 128) ** 0.5
        if fault == "truncation":
            q = (q.float().view(torch.int32) & -65536).view(torch.float32)
        inputs["q"][:], inputs["k"][:] = q, k

    with pytest.raises(AssertionError, match="other bits"):
        check(wrong_step, make_inputs(ROTATE, device))


@pytest.mark.parametrize("name", ["qwen3_t1", "qwen3_store_t1"])
def test_the_benchmarks_compute_what_they_claim(backend, device, name):
    workload = cases.BENCHMARKS[name](device)
    expected = workload.expected(workload.inputs())
    ours = workload.ours(tilewright, workload.inputs(), backend)
    for run in (ours, workload.plain(workload.inputs())):
        assert workload.error(run(), expected) <= workload.tolerance


@pytest.mark.parametrize("eps", [0, 0.0, 1e-50, np.float64(0)])
def test_a_head_of_zeros_stays_zeros_with_no_eps(step, device, eps):
    inputs = make_inputs(replace(ROTATE, tokens=2), device)
    inputs["q"][:, 0] = inputs["k"][:, 0] = 0
    expected = harness.outcome(step, inputs | {"eps": 1e-30})
    assert not expected["q"][:, 0].any()
    harness.assert_same_bits(harness.outcome(step, inputs | {"eps": eps}), expected)


# Conventions


@pytest.mark.parametrize(("is_neox", "partner"), [(True, 32), (False, 1)])
def test_a_quarter_turn_on_paper(step, device, is_neox, partner):
    """Four values of 3 among 128, with this eps, have a root mean square of 1."""
    inputs = make_inputs(Case(1, 1, 1, 128, 64, is_neox, eps=92 / 128, weight_offset=1.0), device)
    table = torch.zeros(2, 64, device=device)
    table[1, 32:] = 1
    inputs |= {"cos_sin_cache": table, "positions": inputs["positions"].fill_(1)}
    expected = torch.zeros(2, 128, dtype=BF16, device=device)
    for name, source, weight in (("q", 0, 1), ("k", partner, -4)):
        inputs[name].zero_()[..., [source, 64, 65, 127]] = 3
        inputs[f"{name}_weight"].fill_(weight)
    expected[0, [partner, 64, 65, 127]] = 6
    expected[1, [64, 65, 127]], expected[1, 0] = -9, 9
    step(**inputs, rope_dim=64)
    harness.assert_within(torch.cat([inputs["q"][0], inputs["k"][0]]), expected, 0)


@pytest.mark.parametrize(
    ("interleaved", "rows"), [(False, [0, 0, 0, 0, 0, 1, 1, 2]), (True, [0, 1, 2, 0, 1, 0, 0, 0])]
)
def test_which_row_of_positions_drives_each_frequency(step, device, interleaved, rows):
    case = Case(1, 1, 1, 128, 16, mrope_section=(5, 2, 1), mrope_interleaved=interleaved)
    inputs = make_inputs(case, device)
    table = torch.zeros(3, 16, device=device)
    table[:, :8] = torch.arange(3, device=device)[:, None]
    inputs["q"][:] = inputs["q_weight"][:] = 1
    step(**inputs | {"cos_sin_cache": table, "positions": torch.arange(3, device=device)[:, None]})
    assert inputs["q"][0, 0, :16].tolist() == rows * 2


@pytest.mark.skipif(harness.ON_GPU, reason="importing transformers is slow, and needs no GPU")
def test_the_oracle_agrees_with_qwen3_5_in_transformers(device):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    config = qwen.Qwen3_5TextConfig(head_dim=128, rope_parameters=rope)
    case = replace(support.EVERYTHING, cache_dtype=None, weight_offset=1.0)
    inputs = make_inputs(case, device)
    normed = []
    for name in "qk":
        norm = qwen.Qwen3_5RMSNorm(128, eps=case.eps).requires_grad_(False)
        norm.weight.copy_(inputs[f"{name}_weight"])
        normed.append(norm(inputs[name].float())[None])
    cos, sin = qwen.Qwen3_5TextRotaryEmbedding(config)(normed[0], inputs["positions"][:, None])
    theirs = qwen.apply_rotary_pos_emb(*normed, cos, sin, unsqueeze_dim=2)
    for ours, expected in zip(reference.qknorm_rope(**inputs), theirs, strict=True):
        harness.assert_within(ours, expected[0], 1e-3)


# Numerical extremes


@pytest.mark.parametrize("path", ["qwen3", "d72_rope40", "d64_fp16", "d510_rope254"])
def test_extreme_heads_are_right_and_disturb_no_other(step, device, path):
    inputs = make_inputs(replace(PATHS[path], tokens=1, q_heads=12), device)
    heads = inputs["q"][0]
    huge, tiny = (65504.0, 2.0**-24) if heads.dtype == FP16 else (2.0**58, 2.0**-100)
    heads[0] = 0
    heads[2] = heads[2].sign() * huge
    heads[4] = heads[4].sign() * tiny
    heads[6, 1], heads[8, -1], heads[10, 0] = huge, NAN, support.INF
    check(step, inputs)


@pytest.mark.parametrize(
    ("path", "scale"),
    [
        ("store_fp8", 1.0),
        ("store_fp8", 1.75),
        ("store_fp8", 0.3),
        ("store_d6_fp8", 1.75),
        ("store_bf16_as_fp16", None),
        ("store_fp16_as_bf16", None),
        ("store_bf16", None),
    ],
)
def test_every_16_bit_value_reaches_the_cache_rightly_rounded(
    step, device, interpreted, path, scale
):
    """Ties, subnormals and overflow, and the quotients that a reciprocal would get wrong."""
    case = replace(PATHS[path], tokens=1, q_heads=1, block_size=1, v_scale=scale)
    patterns = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(case.dtype)
    width = case.head_dim
    if interpreted:  # fewer values, in fewer heads, on the same path
        patterns, width = patterns[::7], 510 if width % 16 else 512
    values = torch.cat([patterns, patterns[: -len(patterns) % width]]).view(1, -1, width)
    inputs = make_inputs(replace(case, k_heads=values.shape[1], head_dim=width), device)
    step(**inputs | {"v": values})
    got = inputs["v_cache"][int(inputs["slots"])]
    harness.assert_within(got.float(), reference.encode(values, got.dtype, scale).float(), 0)


def test_each_scale_is_none_a_float_or_a_tensor(step, device):
    scale = torch.tensor([9.0, 0.3], device=device)[1:]
    for scales in ({"k_scale": None, "v_scale": scale}, {"k_scale": scale, "v_scale": 0.6}):
        check(step, make_inputs(replace(PATHS["store_fp8"], tokens=2), device) | scales)
