"""The top-k in the engines' format, and as the engines call it."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright
from kernels.indexer import checks, pages, reference
from kernels.indexer.inputs import Search, make_search
from tests import harness
from tests.indexer import support
from tests.indexer.support import assert_topk_exact, skip_if_interpreted, topk_step

pytestmark = support.on_topk_backends

SMALL = Search(page=64, fp8=True)
EXACT = replace(SMALL, exact=True)
DEEPSEEK = replace(SMALL, top_k=2048, heads=64)


@pytest.mark.parametrize(
    "search",
    [
        SMALL,
        replace(DEEPSEEK, sequences=((2, 5000), (40, 300))),
        replace(SMALL, sequences=((300, 300),), top_k=100, heads=32),
        replace(SMALL, heads=7, head_dim=100, page=3, top_k=1, index_dtype=torch.int64),
    ],
    ids=["small", "deepseek", "glm5_prefill", "odd"],
)
def test_random_scores(search, backend, device):
    skip_if_interpreted(backend, slow=sum(new for new, _ in search.sequences) > 40)
    inputs = make_search(search, device)
    checks.check_selection(topk_step(backend)(**inputs), inputs)


def test_random_calls(backend, device):
    searches = st.builds(
        Search,
        sequences=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 150)), max_size=4).map(
            tuple
        ),
        top_k=st.integers(0, 40),
        heads=st.sampled_from([0, 1, 5, 33]),
        head_dim=st.sampled_from([0, 12, 128]),
        page=st.sampled_from([1, 8, 48, 64]),
        exact=st.just(True),
        fp8=st.booleans(),
    )

    @support.examples(backend, 40)
    @given(search=searches, return_slots=st.booleans(), seed=st.integers(0, 999))
    def check(search, return_slots, seed):
        inputs = make_search(search, device, seed)
        assert_topk_exact(inputs | {"return_slots": return_slots}, backend)

    check()


@pytest.mark.sanitizer
def test_a_page_worked_out_on_paper(backend, device):
    """Key j's first code is byte 128 j, and its scale starts at byte 8192 + 4 j."""
    cache = torch.zeros(3, 8448, dtype=torch.uint8, device=device)
    one, three, minus_eight = 0x38, 0x44, 0xD0
    cache[2, [5 * 128, 9 * 128, 11 * 128, 63 * 128]] = cache.new_tensor(
        [one, three, minus_eight, one]
    )
    cache[2, 8192:].view(torch.float32)[[5, 9, 11, 63]] = torch.tensor([4.0, 1, -1, 2]).to(device)
    q, weights = torch.eye(1, 128, device=device)[None], torch.ones(1, 1, device=device)
    table = torch.tensor([[1, 2]], device=device)
    call = (q.to(torch.float8_e4m3fn), None, weights, cache.view(3, 64, 132), None, table)
    call += (table.new_tensor([128]), None, 2)
    assert tilewright.indexer_topk(*call, backend=backend).tolist() == [[69, 73]]
    assert tilewright.indexer_topk(*call, return_slots=True, backend=backend).tolist() == [
        [133, 137]
    ]


@pytest.mark.parametrize("size", [2.0**-80, 2.0**80])
def test_weights_of_any_size(size, backend, device):
    inputs = make_search(EXACT, device)
    inputs["head_weights"] *= size
    assert_topk_exact(inputs, backend)


@pytest.mark.parametrize("code", [448, 2.0**-9])
def test_the_largest_and_the_smallest_codes(code, backend, device):
    """All heads are equal, so that their weighted sum is as large as it can be."""
    inputs = make_search(replace(EXACT, heads=64), device)
    codes, scales = pages.parts(inputs["k_cache"])
    inputs["k_cache"] = pages.join(codes * code, scales)
    inputs["q"] = (inputs["q"][:, :1].float() * code).repeat(1, 64, 1).to(inputs["q"].dtype)
    inputs["head_weights"].fill_(1.999)
    checks.check_selection(topk_step(backend)(**inputs), inputs)


def test_a_key_with_nan_comes_last(backend, device):
    inputs = make_search(replace(EXACT, sequences=((1, 64),), top_k=62), device)
    codes, scales = pages.parts(inputs["k_cache"])
    codes[0, 3, 0, 7], scales[0, 20] = torch.nan, torch.nan
    inputs["k_cache"] = pages.join(codes, scales)
    assert assert_topk_exact(inputs, backend).tolist() == [sorted({*range(64)} - {3, 20})]


@pytest.mark.sanitizer
@pytest.mark.parametrize("gap", [4, 8448])
def test_pages_with_gaps_between_them(gap, backend, device):
    """As in a pool that several layers share. 0xFF is NaN as a code and as a scale."""
    inputs = make_search(EXACT, device)
    pool = inputs["k_cache"].new_full((len(inputs["k_cache"]), gap + 8448), 0xFF)
    inputs["k_cache"] = (
        pool[:, gap:].unflatten(1, (64, 1, 132)).copy_(inputs["k_cache"][:, :, None])
    )
    inputs["block_table"][0, 0] = -1
    assert_topk_exact(inputs | {"return_slots": True}, backend)


@pytest.mark.parametrize("heads", [32, 64])
@pytest.mark.parametrize("drafts", range(1, 9))
def test_draft_tokens_with_vllms_metadata(drafts, heads, backend, device):
    """A length for each token, no bounds, a padded request, and a wider buffer for the result."""
    skip_if_interpreted(backend, slow=(drafts, heads) != (3, 64))
    lengths = (9000, 0, 2050, 700) if harness.ON_GPU else (300, 0, 70)
    sequences, top_k = tuple((drafts, length) for length in lengths), lengths[2] - 2
    inputs = make_search(replace(EXACT, sequences=sequences, top_k=top_k, heads=heads), device)
    expected = reference.indexer_topk(**inputs)
    of_tokens = inputs["seq_lens"][:, None] + torch.arange(1 - drafts, 1, device=device).int()
    inputs |= {"seq_lens": of_tokens[:, -1], "cu_seqlens_q": None}
    buffer = expected.new_full((len(expected) + 1, top_k + 3), 7)
    topk_step(backend)(**inputs, out=buffer[:-1, :top_k])
    harness.assert_same_bits(buffer[:-1, :top_k], expected)
    assert (buffer[-1] == 7).all() and (buffer[:, top_k:] == 7).all()


@pytest.mark.parametrize("heads", [32, 64])
def test_ties_fall_the_same_way_however_the_queries_are_sliced(heads, backend, device):
    """Every key holds the same codes in another order, so rounding alone decides."""
    skip_if_interpreted(backend, slow=heads == 32)
    new, length = (300, 9000) if harness.ON_GPU else (9, 200)
    inputs = make_search(replace(SMALL, sequences=((new, length),), top_k=99, heads=heads), device)
    codes, scales = pages.parts(inputs["k_cache"])
    order = torch.rand(
        *codes.shape[:3], heads, generator=torch.Generator().manual_seed(0)
    ).argsort()
    codes[..., :heads] = codes[0, 0, 0, :heads][order]
    inputs["k_cache"] = pages.join(codes, torch.ones_like(scales))
    inputs["q"][:] = torch.eye(heads, 128).to(inputs["q"].dtype)
    inputs["head_weights"].fill_(0.7)
    inputs["cu_seqlens_q"] = None
    with harness.batch_invariant():
        whole = topk_step(backend)(**inputs)
        for rows in (slice(new - 1, new), slice(1, 3), slice(3, 8)):
            some = {name: inputs[name][rows] for name in ("q", "head_weights")}
            some["seq_lens"] = inputs["seq_lens"] - (new - rows.stop)
            harness.assert_same_bits(topk_step(backend)(**inputs | some), whole[rows])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q_scale": torch.ones(10, 4, 1)}, TypeError, "q_scale must be None in the fp8 format"),
        ({"k_scale_cache": torch.ones(1)}, TypeError, "k_scale_cache must be None"),
        ({"head_weights": torch.ones(10, 4).half()}, TypeError, "must be torch.float32"),
        ({"k_cache": torch.ones(6, 64, 1, 128).char()}, TypeError, "k_cache must be torch.uint8"),
        ({"k_cache": torch.ones(6, 64, 136).byte()[..., :132]}, ValueError, "contiguous pages"),
        ({"cu_seqlens_q": None}, ValueError, "rows of q must be a multiple of the 3 sequences"),
        ({"return_slots": 1}, TypeError, "return_slots must be"),
    ],
)
@pytest.mark.backends("torch")
def test_bad_arguments(changes, error, message, backend):
    inputs = make_search(SMALL, torch.device("cpu")) | changes
    with pytest.raises(error, match=f"indexer_topk: .*{message}"):
        topk_step(backend)(**inputs)


def test_slots_must_fit_the_result(backend, device):
    inputs = make_search(SMALL, device)
    inputs["k_cache"] = inputs["k_cache"][:1].expand(1 << 25, -1, -1)
    with pytest.raises(ValueError, match="slots of k_cache must be at most 2147483647"):
        topk_step(backend)(**inputs, return_slots=True)


# Long contexts

CROWDS = {
    "spread": lambda noise: noise,
    "close": lambda noise: 1 + noise / 4096,  # 12 leading bits agree, and a few keys tie
    "few_values": lambda noise: 1 + noise.round() * 2**-23,
    "equal": torch.ones_like,
    "rising": lambda noise: noise.sort().values,
}


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 8, 140])
@pytest.mark.parametrize("crowd", CROWDS)
def test_a_million_keys_with_crowded_scores(crowd, new, backend, device):
    """Each score is its key's scale."""
    length = (1 << 20) + 5
    inputs = make_search(replace(EXACT, sequences=((new, length),), top_k=2048, heads=1), device)
    codes, scales = pages.parts(inputs["k_cache"])
    noise = torch.randn(scales.numel(), generator=torch.Generator().manual_seed(0)).to(device)
    scores = CROWDS[crowd](noise)
    scales[inputs["block_table"][0]] = scores.view_as(scales)
    inputs["k_cache"] = pages.join(codes.fill_(1), scales)
    inputs["q"].view(torch.uint8).fill_(0x38), inputs["head_weights"].fill_(1)
    got = topk_step(backend)(**inputs)
    for row in {0, new // 2, new - 1}:
        ranked = scores[: length - new + 1 + row].argsort(descending=True, stable=True)
        harness.assert_same_bits(got[row], ranked[:2048].sort().values.int())


@pytest.mark.gpu
@pytest.mark.parametrize(("new", "length"), [(3, 1 << 20), (4096, 1 << 17)])
def test_long_contexts_in_a_tenth_of_a_large_score_matrix(new, length, backend, device):
    if backend == "torch" and new > 3:
        pytest.skip("too slow in PyTorch")
    inputs = make_search(replace(DEEPSEEK, sequences=((new, length),)), device)
    out = torch.empty(new, 2048, dtype=torch.int32, device=device)
    assert harness.scratch_bytes(topk_step(backend), inputs | {"out": out}) < 4 * 4096 * 2**17 / 10
    checks.check_selection(topk_step(backend)(**inputs), inputs, every=1 + new // 16)
