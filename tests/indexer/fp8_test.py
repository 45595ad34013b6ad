"""The prolog in the engines' fp8 format."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernels.indexer import cases, fp8, pages
from kernels.indexer.fp8 import E4M3, Case, make_inputs
from kernels.indexer.inputs import Case as Sizes
from tests import harness
from tests.indexer import support
from tests.indexer.support import assert_fp8_right, pack, prolog_step, run_fp8, with_weights

pytestmark = pytest.mark.backends("cuda", "triton", "torch")

BF16 = torch.bfloat16
READ = (*support.FP8_TOKEN_INPUTS, "cos", "sin")
OPTIONS = {
    "sglang": Case(Sizes(rank=384, hadamard="real"), whole=True),
    "vllm": Case(Sizes(hadamard=None, page=64), E4M3, BF16, power_of_two=True, whole=True),
    "interleaved": Case(Sizes(rank=656, is_neox=False, index_dtype=torch.int32, page=3)),
    "bf16": Case(Sizes(rank=272, hadamard=None, is_neox=False, eps=4.0), BF16, BF16),
    "bf16_mixed": Case(Sizes(heads=3), BF16, power_of_two=True),
}


@pytest.fixture(autouse=True)
def few_tokens_in_the_interpreter(request):
    """The larger counts are for the CUDA kernels."""
    given = getattr(request.node, "callspec", None)
    if given and "backend" in given.params:
        support.skip_if_interpreted(
            given.params["backend"], slow=given.params.get("tokens", 0) > 40
        )


@pytest.fixture
def inputs(device):
    return make_inputs(Case(whole=True), device)


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [13, 131])
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(name, tokens, backend, device):
    case = OPTIONS[name]
    case = case._replace(sizes=replace(case.sizes, tokens=tokens))
    assert_fp8_right(make_inputs(case, device), backend, exact_sums=case.whole)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 17, 32, 33, 65, 513, 4099])
@pytest.mark.parametrize("operands", [E4M3, BF16], ids=["e4m3", "bf16"])
@pytest.mark.parametrize("model", [cases.DEEPSEEK, cases.GLM5], ids=["deepseek", "glm5"])
def test_the_models(model, operands, tokens, backend, device):
    sizes = replace(model, tokens=tokens, page=64, hadamard="real" if tokens % 2 else None)
    assert_fp8_right(make_inputs(Case(sizes, operands, power_of_two=tokens < 99), device), backend)


def test_random_calls(backend, device):
    on_cuda = backend == "cuda"
    head_dims = st.just(128) if on_cuda else st.sampled_from([20, 128])

    def sizes_of(head_dim):
        return st.builds(
            Sizes,
            tokens=st.integers(0, 300 if on_cuda else 40),
            hidden=st.integers(1, 60).map(lambda count: count * (8 if on_cuda else 3)),
            rank=st.integers(1, 70).map(lambda count: count * (16 if on_cuda else 5)),
            heads=st.integers(1, 64 if on_cuda else 8),
            head_dim=st.just(head_dim),
            rope=st.just(64) if on_cuda else st.integers(0, head_dim // 2).map(lambda n: 2 * n),
            page=st.integers(1, 20),
            blocks=st.none() | st.integers(0, 3),  # too few, so that some slots are out of range
            hadamard=st.sampled_from(["dense", None]),
            index_dtype=st.sampled_from([torch.int32, torch.int64]),
            is_neox=st.booleans(),
        )

    dtypes = st.sampled_from([E4M3, BF16]), st.sampled_from([torch.float32, BF16])
    calls = st.builds(Case, head_dims.flatmap(sizes_of), *dtypes, st.booleans(), st.just(True))

    @support.examples(backend, 40)
    @given(case=calls, invariant=st.booleans(), seed=st.integers(0, 999))
    def check(case, invariant, seed):
        with harness.batch_invariant() if invariant else nullcontext():
            assert_fp8_right(make_inputs(case, device, seed), backend, exact_sums=True)

    check()


@support.at_any_size
@pytest.mark.parametrize("size", ["hidden", "rank", "heads", "head_dim", "rope", "page"])
def test_the_models_sizes_and_the_page_may_be_zero(size, backend, device):
    sizes = replace(Sizes(rope=0, blocks=2), **{size: 0})
    assert_fp8_right(make_inputs(Case(sizes), device), backend)


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize(
    ("values", "power_of_two", "codes", "scale"),
    [
        ([448, 17, 19, -0.001], False, [448, 16, 20, -(2.0**-9)], 1),
        ([-7, 1], False, [-448, 64], 2.0**-6),
        ([7, 1], True, [448, 64], 2.0**-6),
        ([7.03125, 1], True, [224, 32], 2.0**-5),
        ([], False, [], 1e-4 / 448),
        ([], True, [], 2.0**-22),
    ],
)
def test_rows_worked_out_on_paper(values, power_of_two, codes, scale, tokens, backend, device):
    """Each key, and each token's one query, begins with `values`. Its head weight is 3."""
    sizes = Sizes(tokens, heads=1, hadamard=None, page=64)
    inputs = make_inputs(Case(sizes, BF16, power_of_two=power_of_two), device)
    head, expected = (torch.tensor([*x, *[0.0] * (128 - len(x))]) for x in (values, codes))
    w = inputs["w"]
    w.ln_gamma.zero_(), w.ln_beta.copy_(head), w.w_qb.copy_(head), w.w_proj.fill_(3)
    for name in ("x", "q_norm"):
        inputs[name].zero_()[:, 0] = 1
    inputs["cos"].fill_(1), inputs["sin"].zero_(), inputs["slots"].fill_(-1)
    inputs["slots"][-1] = 65

    got = run_fp8(inputs, backend)
    page = got.k_cache[1].flatten()
    assert page[128:256].view(E4M3).tolist() == got.q[-1, 0].tolist() == expected.tolist()
    assert page[8192 + 4 : 8192 + 8].view(torch.float32).item() == pytest.approx(scale, rel=1e-7)
    assert got.head_weights[-1].item() == pytest.approx(3 * 128**-0.5 * scale, rel=1e-6)


@pytest.mark.parametrize("tokens", [5, 70])
def test_a_position_outside_the_table_stores_no_key(tokens, backend, device):
    inputs = make_inputs(Case(Sizes(tokens, hadamard=None), whole=True), device)
    inputs["positions"][:3] = torch.tensor([-1, len(inputs["cos"]), 2**32 + 1])
    got = assert_fp8_right(inputs, backend)
    assert not got.q[:3, :, :64].float().any()
    changed = (pages.parts(got.k_cache)[1] != pages.parts(inputs["k_cache"])[1]).flatten()
    assert changed.nonzero()[:, 0].tolist() == sorted(inputs["slots"][3:].tolist())
    with harness.check_indices():
        harness.assert_refused(prolog_step(backend), inputs, ValueError, "positions must be -1 or")


@pytest.mark.parametrize("tokens", [5, 70])
def test_an_empty_table(tokens, backend, device):
    inputs = make_inputs(Case(Sizes(tokens), whole=True), device)
    inputs |= {name: inputs[name][:0] for name in ("cos", "sin")}
    harness.assert_same_bits(assert_fp8_right(inputs, backend).k_cache, inputs["k_cache"])


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_padded_token_of_nan_touches_no_other(poison, tokens, backend, device):
    inputs = make_inputs(Case(Sizes(tokens), power_of_two=True), device)
    inputs["slots"][0] = -1
    clean = run_fp8(inputs, backend)
    inputs["x"][0], inputs["q_norm_scale"][0] = poison, poison
    got = run_fp8(inputs, backend)
    assert not got.head_weights[0].isfinite().any()
    harness.assert_same_bits([x[1:] for x in got[:2]], [x[1:] for x in clean[:2]])
    harness.assert_same_bits(got.k_cache, clean.k_cache)


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize("gap", [4, 64])
def test_pages_may_lie_apart_and_have_an_axis_for_their_head(gap, tokens, backend, device):
    inputs = make_inputs(Case(Sizes(tokens), whole=True), device)
    pool = torch.nn.functional.pad(inputs["k_cache"].flatten(1), (gap, 0), value=7)
    view = pool[:, gap:].unflatten(1, (-1, 1, 132))
    q, _, head_weights = prolog_step(backend)(**inputs | {"k_cache": view})
    fp8.check_prolog(fp8.Written(q, head_weights, view), inputs)
    assert (pool[:, :gap] == 7).all()


@pytest.mark.parametrize("tokens", [5, 70])
@pytest.mark.parametrize("layout", harness.LAYOUTS)
def test_every_other_tensor_as_a_view(layout, tokens, backend, device):
    inputs = make_inputs(Case(Sizes(tokens, rank=256), whole=True), device)
    guards, (q, head_weights, _) = harness.Guards(), fp8.indexer_prolog(inputs)
    read = {name: guards.place(inputs[name], layout=layout) for name in READ}
    written = [
        guards.place(torch.zeros_like(x), layout=layout, written=True) for x in (q, head_weights)
    ]
    cache = guards.place(inputs["k_cache"], written=True)
    prolog_step(backend)(**inputs | read | {"k_cache": cache}, out=(written[0], None, written[1]))
    guards.assert_intact()
    fp8.check_prolog(fp8.Written(*written, cache), inputs)


@harness.kernels_only
@pytest.mark.parametrize("operands", [E4M3, BF16], ids=["e4m3", "bf16"])
def test_a_tokens_bits_do_not_depend_on_its_batch(operands, backend, device):
    small = Sizes(20, 640, heads=1, hadamard=None)  # the interpreter's products depend on the row
    sizes = replace(cases.DEEPSEEK, tokens=2100) if harness.ON_GPU else small
    inputs = make_inputs(Case(sizes, operands), device)
    with harness.batch_invariant():
        whole = assert_fp8_right(inputs, backend)
        for tokens in (slice(7, 8), slice(3, 200), slice(5, 900)):
            part = run_fp8(support.some_tokens(inputs, tokens) | {"k_cache": whole[2]}, backend)
            harness.assert_same_bits(part, (whole[0][tokens], whole[1][tokens], whole[2]))


def test_the_check_refuses_a_rounding_too_many(device):
    inputs = make_inputs(Case(Sizes(40, hadamard=None), power_of_two=True), device)
    right = fp8.indexer_prolog(inputs)
    fp8.check_prolog(right, inputs)
    twice = fp8.quantise(fp8.project(inputs)[0].bfloat16().double(), power_of_two=True)[0]
    with pytest.raises(AssertionError, match="codes that are not the nearest"):
        fp8.check_prolog(right._replace(q=twice.float().to(E4M3)), inputs)


def shifted(x):
    return torch.nn.functional.pad(x.flatten(), (1, 0))[1:].view(x.shape)


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("q_norm", torch.Tensor.bfloat16, TypeError, "torch.float8_e4m3fn, got torch.bfloat16"),
        ("q_norm_scale", lambda x: None, TypeError, "a tensor, got NoneType"),
        ("q_norm_scale", lambda x: x.repeat(1, 2), ValueError, r"of shape \[5, 1\]"),
        ("positions", lambda x: None, TypeError, "a tensor, got NoneType"),
        ("cos", torch.Tensor.half, TypeError, "torch.bfloat16 or torch.float32"),
        ("cos", lambda x: x.repeat(1, 3), ValueError, "at most half of the head size, 128, got 96"),
        ("sin", torch.Tensor.bfloat16, TypeError, "torch.float32"),
        ("k_cache", torch.Tensor.char, TypeError, "torch.uint8"),
        ("k_cache", lambda x: x.flatten(1), ValueError, r"of shape \[blocks, page, 132\]"),
        ("k_cache", lambda x: x[:, ::2], ValueError, "made of contiguous pages"),
        ("k_cache", shifted, ValueError, "made of contiguous pages that start on 4 bytes"),
        ("k_scale_cache", lambda x: torch.ones(1), TypeError, "None in the fp8 format"),
        ("power_of_two", int, TypeError, "a bool"),
    ],
)
def test_bad_arguments(name, spoil, error, message, backend, inputs):
    inputs[name] = spoil(inputs[name])
    pattern = f"indexer_prolog: (the width of )?{name} must be {message}"
    harness.assert_refused(prolog_step(backend), inputs, error, pattern)


def test_scales_must_suit_the_weights(backend, inputs):
    w = inputs["w"]
    with pytest.raises(ValueError, match=r"w_qb_scale must be of shape \[1, 2\], got \[2, 1\]"):
        pack(w._replace(w_qb_scale=w.w_qb_scale.T), backend)
    with pytest.raises(TypeError, match="w_qb_scale must be None if w_qb is bf16"):
        pack(with_weights(inputs, w_qb=w.w_qb.bfloat16())["w"], backend)
