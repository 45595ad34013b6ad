"""QK-norm + RoPE and the cache write, on every back end.

On a GPU, each new mix of dtypes, pair style and head size costs a Triton compilation, so tests
start from the cases of `PATHS` where they can.
"""

import itertools
from dataclasses import astuple, replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright
from kernels.qknorm_rope import cases, reference
from kernels.qknorm_rope.cases import PATHS, Case, make_inputs, some_tokens
from tests import harness

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
NAN, INF = float("nan"), float("inf")
ROTATE, STORE, EVERYTHING = PATHS["qwen3"], PATHS["store_bf16"], PATHS["store_fp8_mrope"]
WRITTEN = ("q", "k", "k_cache", "v_cache")
READ = ("v", "q_weight", "k_weight", "cos_sin_cache", "positions", "slots")
SAMPLED = 12 if harness.ON_GPU else 6

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton.runtime.interpreter")

kernels_only = pytest.mark.backends("cuda", "triton")
at_scale = pytest.mark.backends("cuda", "torch", *(["triton"] if harness.ON_GPU else []))
both_ops = pytest.mark.parametrize("case", [ROTATE, EVERYTHING], ids=["rotate", "store"])
both_paths = pytest.mark.parametrize("path", ["store_bf16", "store_d70"])


@pytest.fixture
def step(backend):
    def run(**inputs):
        cases.op_for(tilewright, inputs)(**inputs, backend=backend)

    return run


@pytest.fixture
def interpreted(backend):
    """Triton's interpreter takes tens of milliseconds a token."""
    return backend == "triton" and not harness.ON_GPU


def assert_right(before, after):
    """Live heads are right up to fp32's doubt about a rounding, and all else is right by bits."""
    live, expected = cases.look_up(before)[0], dict(before)
    for name in "qk":
        got, (low, high) = after[name], cases.right_range(before, name)
        right = ((low <= got) & (got <= high)) | (low.isnan() & got.isnan())
        expected[name] = torch.where(live[:, None, None], got.where(right, low), before[name])
    for name in "kv" if "slots" in before else "":
        cache, scale = before[f"{name}_cache"], before[f"{name}_scale"]
        written = reference.write(cache, after[name], before["slots"], live, scale)
        expected[f"{name}_cache"] = written
    harness.assert_same_bits(after, expected)


def check(step, inputs):
    """Run `step` on `inputs` as they lie, and hold the outcome to the oracle."""
    before = {name: x.clone() if torch.is_tensor(x) else x for name, x in inputs.items()}
    step(**inputs)
    assert_right(before, inputs)


def check_guarded(step, inputs, layout="compact", **layouts):
    """`check`, with each tensor among markers, in its own layout or else in the common one."""
    guards = harness.Guards()
    placed = {
        name: guards.place(inputs[name], layouts.get(name, layout), written=name in WRITTEN)
        for name in WRITTEN + READ
        if name in inputs
    }
    check(step, inputs | placed)
    guards.assert_intact()


def with_padding(inputs):
    """Token 1 has no position and holds NaN, and token 2 has no slot."""
    inputs["positions"][..., 1] = -1
    inputs["q"][1] = inputs["k"][1] = NAN
    if "slots" in inputs:
        inputs["slots"][2] = -1
    return inputs


def of_size(case, values):
    """`case` with about this many values in q and k, and head counts that divide by nothing."""
    return replace(case, tokens=values // (18 * case.head_dim) + 3, q_heads=13, k_heads=5)


# Against the oracle


@pytest.mark.sanitizer
@pytest.mark.parametrize("path", PATHS)
def test_every_path(step, device, path):
    case = replace(PATHS[path], tokens=4, q_heads=9, k_heads=3)
    check_guarded(step, with_padding(make_inputs(case, device)))


@at_scale
@pytest.mark.parametrize("path", PATHS)
def test_every_path_however_heads_are_dealt_to_warps(step, device, path):
    for exponent in (17, 19, 20, 21, 23, 24) if harness.ON_GPU else (15,):
        check(step, with_padding(make_inputs(of_size(PATHS[path], 2**exponent), device)))


@at_scale
@pytest.mark.sanitizer
@pytest.mark.parametrize("path", ["qwen3", "flux", "store_fp16", "store_fp8_mrope", "store_d70"])
def test_a_large_call_writes_nothing_stray(step, device, path):
    case = of_size(PATHS[path], 2**22 if harness.ON_GPU else 2**15)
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
    most = 4097 if harness.ON_GPU else 2 if interpreted else 33
    counts = [count for count in cases.SGLANG_TOKENS if count <= most]
    for batch in filter(None, (counts[:21], counts[21:23], counts[23:24], counts[24:])):
        before = make_inputs(replace(case, tokens=sum(batch)), device)
        after = before | {name: before[name].clone() for name in "qk"}
        for start, end in itertools.pairwise([0, *itertools.accumulate(batch)]):
            step(**some_tokens(after, slice(start, end)))
        assert_right(before, after)
        assert_near_unfused(before, after)


@at_scale
@pytest.mark.parametrize("is_neox", [True, False])
@pytest.mark.parametrize("rope_dim", [64, 96])
def test_partial_rotation_around_512_tokens(step, device, rope_dim, is_neox):
    for tokens in (1, 511, 512, 513):
        check(step, make_inputs(Case(tokens, 8, 2, 128, rope_dim, is_neox), device))


@pytest.mark.gpu
@pytest.mark.backends("cuda")
@pytest.mark.parametrize("is_neox", [True, False])
def test_every_head_size_that_is_a_multiple_of_8(step, device, is_neox):
    for size in range(8, 513, 8):
        rope_dim = max(8, size // 32 * 16) if size % 3 else size
        case = replace(STORE, head_dim=size, rope_dim=rope_dim, is_neox=is_neox)
        check(step, make_inputs(case, device))


@st.composite
def variations(draw, case, most_tokens):
    """`case` with other sizes and options, of those that Triton takes at run time."""
    unit = draw(st.sampled_from([2, 8, 16]))
    units = draw(st.integers(1 if case.head_dim == 64 else 256 // unit + 1, case.head_dim // unit))
    frequencies = draw(st.integers(0, units)) * unit // 2
    low, high = sorted(draw(st.integers(0, frequencies)) for _ in range(2))
    section = draw(st.sampled_from([None, (low, high - low, frequencies - high)]))
    return replace(
        case,
        tokens=draw(st.integers(1, most_tokens)),
        q_heads=draw(st.integers(1, 2 * most_tokens)),
        k_heads=draw(st.integers(1, most_tokens)),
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
    case = replace(EVERYTHING, cache_dtype=None, weight_offset=1.0)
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


# Padding and empty input


@pytest.mark.parametrize("name", ["positions", "slots"])
@both_paths
def test_an_index_out_of_range_is_padding(step, device, path, name):
    inputs = make_inputs(replace(PATHS[path], tokens=9, block_size=8), device)
    limit = 256 if name == "positions" else 24
    extremes = torch.iinfo(inputs[name].dtype)
    wraps_to_1 = 2**32 + 1 if extremes.bits == 64 else -1
    indices = [limit - 1, -1, 0, -2, limit, extremes.max, extremes.min, wraps_to_1, 2]
    inputs[name][:] = torch.tensor(indices, device=device)
    check_guarded(step, inputs)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("section", [(22, 21, 21), (40, 24, 0), (0, 0, 64)], ids=str)
def test_padding_in_one_row_skips_a_token_if_that_row_is_used(step, device, section, interleaved):
    case = replace(STORE, tokens=3, mrope_section=section, mrope_interleaved=interleaved)
    inputs = make_inputs(case, device)
    inputs["positions"].diagonal().fill_(-1)
    check_guarded(step, inputs)


@pytest.mark.parametrize(
    "sizes",
    [{name: 0} for name in ("tokens", "q_heads", "k_heads", "head_dim", "rope_dim")]
    + [{"q_heads": 0, "k_heads": 0}],
    ids=lambda sizes: "+".join(sizes),
)
@pytest.mark.parametrize("case", [ROTATE, STORE], ids=["rotate", "store"])
def test_a_size_of_0(step, device, case, sizes):
    check_guarded(step, make_inputs(replace(case, **{"tokens": 2} | sizes), device))


@pytest.mark.parametrize(
    ("names", "axis"),
    [(["cos_sin_cache"], 0), (["k_cache", "v_cache"], 0), (["k_cache", "v_cache"], 1)],
    ids=["positions", "blocks", "block_size"],
)
def test_every_index_into_nothing_is_padding(step, device, names, axis):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    inputs["positions"][0] = 0
    inputs["slots"][:] = torch.arange(2, device=device)
    check_guarded(step, inputs | {name: inputs[name].narrow(axis, 0, 0) for name in names})


# Views and large offsets


@pytest.mark.parametrize("layout", harness.LAYOUTS)
@pytest.mark.parametrize("path", ["store_bf16", "store_fp8_mrope"])
def test_all_tensors_as_views(step, device, path, layout):
    check_guarded(step, make_inputs(replace(PATHS[path], tokens=3), device), layout)


@pytest.mark.parametrize("name", WRITTEN + READ)
def test_one_view_among_compact_tensors(step, device, name):
    """Each alone must take a call off the vector path, straight after that path served it."""
    inputs = make_inputs(replace(STORE, tokens=2), device)
    for layout in ("compact", "offset", "stepped"):
        check_guarded(step, inputs, **{name: layout})


@pytest.mark.parametrize("name", [*WRITTEN, "v", "cos_sin_cache"])
def test_one_stride_that_breaks_the_alignment(step, device, name):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    inputs["positions"] |= 1
    inputs["slots"][:] = torch.tensor([17, 1], device=device)
    x = inputs[name]
    for axis in range(x.dim() - 1):
        strides = [stride << (x.dim() - 1 - i) for i, stride in enumerate(x.contiguous().stride())]
        strides[axis] += 8 // x.itemsize
        check(step, inputs | {name: x.new_empty_strided(x.shape, strides).copy_(x)})


def test_the_views_that_engines_pass(step, device):
    """q, k and v are one tensor, and so are both caches, with heads outside a block's tokens."""
    inputs = make_inputs(replace(STORE, mrope_section=(16, 24, 24)), device)
    caches = torch.randn(2, 2, 2, 16, 128, device=device).to(BF16).transpose(2, 3)
    views = {
        "k_cache": caches[:, 0],
        "v_cache": caches[:, 1],
        "positions": inputs["positions"][0].expand(3, -1),
        "k_weight": inputs["q_weight"],
    }
    check(step, inputs | views)


def test_inputs_that_are_only_read_may_be_broadcast(step, device):
    inputs = make_inputs(STORE, device)
    names = ("v", "q_weight", "cos_sin_cache", "positions")
    check(step, inputs | {name: inputs[name][:1].expand_as(inputs[name]) for name in names})


@pytest.mark.parametrize(
    ("name", "axis"),
    [
        ("q", 0),
        ("q", 1),
        ("q", 2),
        ("k", 0),
        ("v", 0),
        ("v", 1),
        ("k_cache", 0),
        ("v_cache", 0),
        ("v_cache", 1),
        ("cos_sin_cache", 0),
    ],
)
def test_offsets_past_32_bits(step, device, name, axis, much_memory):
    """With three or more rows, the stride itself fits in 32 bits, and only the product does not."""
    inputs = make_inputs(replace(STORE, tokens=3, k_heads=3, block_size=3), device)
    inputs["positions"][0] = 255
    inputs["slots"][:] = torch.tensor([8, 0, 4], device=device)
    check(step, inputs | {name: harness.far_apart(inputs[name], axis)})


@at_scale
def test_2049_rows_at_a_stride_of_2_to_the_20(step, device, much_memory):
    inputs = make_inputs(replace(STORE, tokens=2049), device)
    qkv = harness.far_apart(torch.cat([inputs[name] for name in "qkv"], dim=1))
    check(step, inputs | dict(zip("qkv", qkv.split([4, 2, 2], dim=1), strict=True)))


@at_scale
@pytest.mark.parametrize("counts", [(66_000, 1, 1), (1, 66_000, 1), (1, 1, 66_000)], ids=str)
def test_counts_past_65535(step, device, counts):
    sizes = dict(zip(("tokens", "q_heads", "k_heads"), counts, strict=True))
    for path in ("store_bf16_as_fp16", "store_d6_fp8"):
        check(step, make_inputs(replace(PATHS[path], **sizes, block_size=1), device))


# Numerical extremes


@pytest.mark.parametrize("path", ["qwen3", "d72_rope40", "d64_fp16", "d510_rope254"])
def test_extreme_heads_are_right_and_disturb_no_other(step, device, path):
    inputs = make_inputs(replace(PATHS[path], tokens=1, q_heads=12), device)
    heads = inputs["q"][0]
    huge, tiny = (65504.0, 2.0**-24) if heads.dtype == FP16 else (2.0**58, 2.0**-100)
    heads[0] = 0
    heads[2] = heads[2].sign() * huge
    heads[4] = heads[4].sign() * tiny
    heads[6, 1], heads[8, -1], heads[10, 0] = huge, NAN, INF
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


# Leftovers and determinism


def test_a_call_keeps_nothing_of_the_last_but_its_shapes(step, device):
    for seed, number in enumerate((0.5, 2, 0.125)):
        floats = dict.fromkeys(("eps", "weight_offset", "k_scale", "v_scale"), number)
        check(step, make_inputs(replace(PATHS["store_fp8"], tokens=2), device, seed) | floats)


def test_each_scale_is_none_a_float_or_a_tensor(step, device):
    scale = torch.tensor([9.0, 0.3], device=device)[1:]
    for scales in ({"k_scale": None, "v_scale": scale}, {"k_scale": scale, "v_scale": 0.6}):
        check(step, make_inputs(replace(PATHS["store_fp8"], tokens=2), device) | scales)


@both_paths
def test_repeats_give_the_same_bits(step, device, interpreted, path):
    case = replace(PATHS[path], tokens=2 if interpreted else 67)
    harness.assert_repeatable(step, make_inputs(case, device), times=3 if interpreted else 200)


@kernels_only
@pytest.mark.parametrize("path", ["qwen3", "d64_fp16", "d512_fp16", "store_fp16", "store_d70"])
def test_a_token_has_the_same_bits_in_any_batch(step, device, interpreted, path):
    case = replace(PATHS[path], tokens=3) if interpreted else of_size(PATHS[path], 2**24)
    inputs = make_inputs(case, device)

    def in_pieces(**inputs):
        start = 0
        for size in itertools.cycle([1, 2, 7, 64, 300, case.tokens // 8, case.tokens // 3]):
            step(**some_tokens(inputs, slice(start, start + size)))
            if (start := start + size) >= case.tokens:
                return

    with harness.batch_invariant():
        harness.assert_same_bits(harness.outcome(in_pieces, inputs), harness.outcome(step, inputs))


@pytest.mark.gpu
def test_a_lone_token_of_an_unaligned_view_has_the_bits_that_it_has_in_a_batch(step, device):
    inputs = make_inputs(of_size(ROTATE, 2**20), device)
    tokens, heads, head_dim = inputs["q"].shape
    rows = torch.nn.functional.pad(inputs["q"].flatten(1), (0, 2))

    def new_q(pieces):
        q = rows.clone()[:, :-2].unflatten(1, (heads, head_dim))
        for piece in pieces:
            step(**some_tokens({**inputs, "q": q, "k": inputs["k"].clone()}, piece))
        return q[:256]

    lone = [slice(token, token + 1) for token in range(min(tokens, 256))]
    harness.assert_same_bits(new_q(lone), new_q([slice(None)]))


# torch.compile


@pytest.mark.parametrize("case", [ROTATE, PATHS["store_d70"]], ids=["rotate", "store"])
def test_opcheck(step, device, case):
    harness.assert_opcheck(step, make_inputs(replace(case, tokens=2), device))


@both_ops
def test_compiles_whole_on_views_of_one_qkv_at_any_token_count(step, device, case):
    def layer(qkv, **inputs):
        q, k, v = qkv.split([4, 2, 2], dim=1)
        step(q=q, k=k, **({"v": v} if "slots" in inputs else {}), **inputs)
        return q * 2

    def fused(tokens):
        inputs = make_inputs(replace(case, tokens=tokens), device)
        inputs |= {"v_scale": 0.6} if "slots" in inputs else {"v": inputs["k"]}
        qkv = torch.cat([inputs.pop(name) for name in "qkv"], dim=1)
        return inputs | {"qkv": qkv}

    harness.assert_compiles_whole(layer, fused(2), fused(3), dynamic=True)


@pytest.mark.gpu
@pytest.mark.backends("triton")
def test_no_token_count_compiles_after_warmup(step, device):
    inputs = make_inputs(replace(STORE, tokens=300), device)

    def first(tokens):
        step(**some_tokens(inputs, slice(tokens)))

    tilewright.warmup(first, 300)
    with harness.count_compilations() as compiled:
        for tokens in range(1, 301):
            first(tokens)
    assert compiled == []


# Streams and graphs


@pytest.mark.gpu
@kernels_only
@both_ops
def test_a_graph_captured_on_padding_replays_on_new_contents(step, device, case):
    captured, later = make_inputs(case, device), make_inputs(case, device, seed=1)
    captured["positions"].fill_(-1)
    if "slots" in captured:
        captured["slots"].fill_(-1)
        later["k_scale"] *= 3
        later["v_scale"] *= 5
    harness.assert_graph_replays(step, captured, later)


@pytest.mark.gpu
@kernels_only
@both_ops
def test_work_goes_to_the_current_stream_with_no_sync_and_no_scratch(step, device, case):
    inputs = make_inputs(case, device)
    harness.assert_follows_stream(step, inputs)
    harness.assert_runs_in_a_new_thread(step, inputs)
    harness.assert_never_syncs(step, inputs)
    assert harness.scratch_bytes(step, inputs) == 0


def written_by_torch(x):
    """A copy of `x` that is all zeros until the last kernel on the stream has run."""
    return torch.mul(x, 1, out=torch.zeros_like(x))


def written_by_a_store(step, carrier, x):
    """The same, from a kernel that lets the next start early: x ends its v, and so its cache."""
    data = x.reshape(-1).view(torch.uint8)
    source, copy = (
        carrier[name].view(-1).view(torch.uint8)[-len(data) // 16 * 16 :][: len(data)]
        for name in ("v", "v_cache")
    )
    source.copy_(data)
    copy.zero_()
    step(**carrier)
    return copy.view(x.dtype).view(x.shape)


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize("name", ["q", "k", *READ, "k_scale"])
def test_an_input_written_straight_before_the_call_is_seen(step, device, name):
    inputs, later = (make_inputs(EVERYTHING, device, seed) for seed in range(2))
    carrier = make_inputs(replace(STORE, tokens=1024, q_heads=32, k_heads=8), device)
    carrier |= {
        "v": carrier["v"].contiguous(),
        "v_cache": carrier["v_cache"][:64],
        "k_cache": carrier["k_cache"][:64],
        "slots": torch.arange(1024, device=device),
    }

    def chain(producer, **inputs):
        torch.cuda._sleep(1_000_000)  # so that both kernels are queued before the first starts
        late = producer(inputs[name])
        step(**inputs | {name: late})
        inputs[name].copy_(late)

    expected = harness.outcome(step, inputs)
    for producer in (written_by_torch, partial(written_by_a_store, step, carrier)):
        eager = [harness.outcome(partial(chain, producer), inputs) for _ in range(4)]
        harness.assert_same_bits(eager, [expected] * 4)
        harness.assert_graph_replays(partial(chain, producer), inputs, later)


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize("path", ["qwen3", "store_bf16", "store_d70"])
def test_back_to_back_calls_on_the_same_tokens_keep_their_order(step, device, path):
    inputs = make_inputs(replace(PATHS[path], tokens=2048, q_heads=32, k_heads=8), device)

    def chain(between, **inputs):
        torch.cuda._sleep(2_000_000)
        for last in (2048, 1, 1, 128, 2048, 128, 1, 2048):
            step(**some_tokens(inputs, slice(-last, None)))
            between()

    queued, synced = partial(chain, lambda: None), partial(chain, torch.cuda.synchronize)
    expected = harness.outcome(synced, inputs)
    harness.assert_same_bits(harness.outcome(queued, inputs), expected)
    harness.assert_graph_replays(queued, inputs, inputs)


# Bad input

# The argument, what is done to it, the error, and what its message says from the op's name on.
BAD_INPUTS = [
    ("q", lambda x: x.tolist(), TypeError, "q must be a tensor, got list"),
    ("q", lambda x: x.float(), TypeError, "q must be .*float16.*, got torch.float32"),
    ("q", lambda x: x.flatten(1), ValueError, r"q must be of shape \[T, Hq, D\], got \[5, 512\]"),
    ("q", lambda x: x[..., :127], ValueError, "the head size of q must be even.*, got 127"),
    ("q", lambda x: x.new_zeros(5, 4, 514), ValueError, "the head size .* at most 512, got 514"),
    ("q", lambda x: x[:1].expand(5, -1, -1), ValueError, "q must be .* do not share memory"),
    ("k", lambda x: x.half(), TypeError, "k must be torch.bfloat16, got torch.float16"),
    ("k", lambda x: x[:4], ValueError, r"k must be of shape \[5, Hk, 128\], got \[4, 2, 128\]"),
    ("k", lambda x: x[..., :64], ValueError, "k must be of shape"),
    ("q_weight", lambda x: x[:64], ValueError, r"q_weight must be of shape \[128\], got \[64\]"),
    ("q_weight", lambda x: x.clone().requires_grad_(), ValueError, "q_weight .* requires grad"),
    ("k_weight", lambda x: x.half(), TypeError, "k_weight must be .*, got torch.float16"),
    ("k_weight", lambda x: None, TypeError, "k_weight must be a tensor, got NoneType"),
    ("cos_sin_cache", lambda x: x.double(), TypeError, "cos_sin_cache .*, got torch.float64"),
    ("cos_sin_cache", lambda x: x[:, :63], ValueError, "the width of cos_sin_cache .*, got 63"),
    ("cos_sin_cache", lambda x: x.repeat(1, 2), ValueError, "the width .* 128, got 256"),
    ("positions", lambda x: x.float(), TypeError, "positions must be .*, got torch.float32"),
    ("positions", lambda x: x[:4], ValueError, r"positions must be of shape \[5\], got \[4\]"),
    ("positions", lambda x: x.expand(3, -1), ValueError, "mrope_section must be given"),
    ("is_neox", lambda x: 1, TypeError, "is_neox must be a bool, got 1"),
    ("eps", lambda x: "1e-6", TypeError, "eps must be a float, got '1e-6'"),
    ("rope_dim", lambda x: 64, ValueError, "rope_dim must be 128, the width .*, got 64"),
    ("rope_dim", lambda x: 128.0, TypeError, "rope_dim must be an int, got 128.0"),
    ("weight_offset", lambda x: None, TypeError, "weight_offset must be a float, got None"),
    ("round_norm", lambda x: "yes", TypeError, "round_norm must be a bool, got 'yes'"),
    ("mrope_section", lambda x: 64, TypeError, "mrope_section must be a list .*, got int"),
    ("mrope_section", lambda x: [32, 32], ValueError, "mrope_section must be three counts"),
    ("mrope_section", lambda x: [1, 2, 3], ValueError, r"mrope_section .* 64, got \[1, 2, 3\]"),
    ("mrope_section", lambda x: [65, 0, -1], ValueError, r"mrope_section\[2\] .*, got -1"),
    ("mrope_section", lambda x: [16, 24, 24], ValueError, r"positions must be of shape \[3, 5\]"),
    ("mrope_interleaved", lambda x: True, ValueError, "mrope_section must be given"),
    ("v", lambda x: x[:, :1], ValueError, r"v must be of shape \[5, 2, 128\], got \[5, 1, 128\]"),
    ("v", lambda x: x.half(), TypeError, "v must be torch.bfloat16, got torch.float16"),
    ("k_cache", lambda x: x.float(), TypeError, "k_cache must be .*, got torch.float32"),
    ("k_cache", lambda x: x.flatten(0, 1), ValueError, "k_cache must be of shape"),
    ("v_cache", lambda x: x[:1], ValueError, r"v_cache must be of shape \[2, 16, 2, 128\]"),
    ("v_cache", lambda x: x.to(BF16), TypeError, "v_cache must be torch.float8_e4m3fn"),
    ("slots", lambda x: x.short(), TypeError, "slots must be .*, got torch.int16"),
    ("slots", lambda x: x[1:], ValueError, r"slots must be of shape \[5\], got \[4\]"),
    ("k_scale", lambda x: "1", TypeError, "k_scale must be a float, got '1'"),
    ("k_scale", lambda x: 0.0, ValueError, "k_scale must be positive"),
    ("k_scale", lambda x: 1e-50, ValueError, "k_scale must be positive"),
    ("v_scale", lambda x: -1, ValueError, "v_scale must be positive"),
    ("v_scale", lambda x: float("nan"), ValueError, "v_scale must be finite"),
    ("v_scale", lambda x: torch.ones(2), ValueError, r"v_scale must be of shape \[1\], got \[2\]"),
    ("v_scale", lambda x: torch.ones(1).half(), TypeError, "v_scale must be torch.float32"),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"), BAD_INPUTS, ids=[row[0] for row in BAD_INPUTS]
)
def test_bad_input_is_refused_before_any_write(device, name, spoil, error, message):
    inputs = make_inputs(PATHS["store_fp8"], device)
    inputs[name] = spoil(inputs.get(name))
    calls = {"qknorm_rope_store": inputs}
    if name not in cases.STORE_ONLY:
        calls["qknorm_rope"] = cases.without_store(inputs)
    for op, arguments in calls.items():
        harness.assert_refused(getattr(tilewright, op), arguments, error, f"^{op}: {message}")


def test_only_an_fp8_cache_takes_a_scale(step, device):
    inputs = make_inputs(STORE, device) | {"k_scale": 0.5}
    harness.assert_refused(step, inputs, ValueError, "k_scale must be None with a torch.bfloat16")


def test_tensors_on_two_devices_are_refused(step, device):
    inputs = make_inputs(ROTATE, device)
    with pytest.raises(ValueError, match=f"positions must be on {device}, like q, got meta"):
        step(**inputs | {"positions": inputs["positions"].to("meta")})


def test_a_weight_may_require_grad_only_with_grad_mode_off(step, device):
    inputs = make_inputs(replace(ROTATE, tokens=1), device)
    inputs["q_weight"].requires_grad_()
    with torch.no_grad():
        check(step, inputs)
    with pytest.raises(ValueError, match="requires grad"):
        step(**inputs)


@pytest.mark.parametrize(
    ("name", "indices", "message"),
    [
        ("positions", [0, 256], r"positions must be -1 or in \[0, 256\), got 256"),
        ("slots", [-2, 0], r"slots must be -1 or in \[0, 32\), got -2"),
        ("slots", [7, 7], "slots must be free of repeats, got 7"),
    ],
    ids=["position", "slot", "repeat"],
)
def test_check_mode_refuses_a_stray_index(step, device, name, indices, message):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    with harness.check_indices():
        check(step, inputs | {name: torch.tensor([-1, -1], device=device)})
        stray = inputs | {name: torch.tensor(indices, device=device)}
        harness.assert_refused(step, stray, ValueError, message)


@pytest.mark.parametrize(
    ("forced", "message"),
    [("cuda", "the cuda back end cannot serve"), ("ascend", "has only"), ("best", "backend must")],
)
def test_a_forced_back_end_that_cannot_serve_says_why(forced, message):
    inputs = make_inputs(ROTATE, torch.device("cpu")) | {"backend": forced}
    harness.assert_refused(tilewright.qknorm_rope, inputs, ValueError, message)
