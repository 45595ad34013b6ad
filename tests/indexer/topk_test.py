"""The indexer's top-k selects exactly the keys of the contract."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from kernels.indexer import checks
from kernels.indexer.inputs import Search, make_search
from tests import harness
from tests.indexer import support
from tests.indexer.support import CACHES, assert_topk_exact, skip_if_interpreted, topk_step

pytestmark = support.on_topk_backends

EXACT = Search(exact=True)
PAGES = (16, 128)  # shorter and longer than a step of keys


@pytest.mark.parametrize(
    "search",
    [
        Search(),
        Search(((2, 5000), (40, 300)), top_k=2048, heads=64, page=128),
        Search(((300, 300),), top_k=100, heads=32, page=64, index_dtype=torch.int64),
        Search(heads=7, head_dim=100, page=1, top_k=1),
    ],
    ids=["small", "deepseek", "glm5_prefill", "odd"],
)
def test_random_scores(search, backend, device):
    skip_if_interpreted(backend, slow=sum(new for new, _ in search.sequences) > 40)
    inputs = make_search(search, device)
    checks.check_selection(topk_step(backend)(**inputs), inputs)


@pytest.mark.backends("triton", "torch")
def test_heads_longer_than_128(backend, device):
    inputs = make_search(Search(heads=7, head_dim=200, page=1, top_k=1), device)
    checks.check_selection(topk_step(backend)(**inputs), inputs)


@pytest.mark.backends("torch")
def test_heads_too_long_for_an_exact_product_in_fp32(backend, device):
    inputs = make_search(Search(heads=7, head_dim=1100, page=1, top_k=1), device)
    checks.check_selection(topk_step(backend)(**inputs), inputs)


@pytest.mark.parametrize("length", [2047, 2048, 2049, 4095, 4096, 4097, 8193, 70001])
def test_ties_across_blocks_of_keys(length, backend, device):
    skip_if_interpreted(backend, slow=length not in (2049, 4096, 4097))
    search = Search(((3, length),), top_k=2048, heads=2, head_dim=8, page=128, exact=True)
    assert_topk_exact(make_search(search, device), backend)


def test_random_calls(backend, device):
    searches = st.builds(
        Search,
        sequences=st.lists(st.tuples(st.integers(0, 6), st.integers(0, 90)), max_size=4).map(tuple),
        top_k=st.integers(0, 40),
        heads=st.integers(1, 7),
        head_dim=st.sampled_from([1, 10, 128]),
        page=st.integers(1, 33),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        exact=st.just(True),
    )

    @support.examples(backend, 60)
    @given(search=searches, seed=st.integers(0, 999))
    def check(search, seed):
        assert_topk_exact(make_search(search, device, seed), backend)

    check()


# Worked out on paper


def scored(scores, device, top_k, new=1):
    """One sequence whose queries give these scores to its keys."""
    search = Search(((new, len(scores)),), top_k, heads=1, page=len(scores))
    inputs = make_search(search, device)
    for name in ("q", "k_cache"):
        inputs[name].zero_()[..., 0] = 1
    inputs["q_scale"].fill_(1), inputs["head_weights"].fill_(1)
    inputs["k_scale_cache"].view(-1).copy_(torch.tensor(scores))
    return inputs


@pytest.mark.parametrize(
    ("scores", "chosen"),
    [
        ([1, 5, 3, 9], [1, 3]),
        ([-4, -1, -3, -2], [1, 3]),
        ([2, 7, 2, 2], [0, 1]),
        ([-0.0, 0.0, -0.0, 0.0], [0, 1]),
        ([-1, -0.0, 0.0, 2**-24], [1, 3]),
        ([torch.nan, -5, torch.inf, torch.nan], [1, 2]),
        ([torch.nan, -torch.inf, torch.nan], [0, 1]),
        ([-torch.inf], [0, -1]),
    ],
)
def test_the_order_of_scores(scores, chosen, backend, device):
    assert assert_topk_exact(scored(scores, device, top_k=2), backend).tolist() == [chosen]


def test_a_query_sees_itself_and_nothing_later(backend, device):
    got = assert_topk_exact(scored([1, 2, 3, 4], device, top_k=2, new=4), backend)
    assert got.tolist() == [[0, -1], [0, 1], [1, 2], [2, 3]]


def test_relu_comes_before_the_signed_scales(backend, device):
    """The products are 2, -9 and 1, so the scores are -2, 0 and 1."""
    inputs = scored([1, -1, -1], device, top_k=1)
    inputs["k_cache"][0, :, 0, 0] = torch.tensor([2, -9, 1])
    inputs["q_scale"].fill_(-1)
    assert assert_topk_exact(inputs, backend).tolist() == [[2]]


def test_scores_keep_fp32(backend, device):
    """The largest products differ by one part in two million, at the largest scales."""
    inputs = scored([32768] * 3, device, top_k=1)
    inputs["q"].fill_(-128)[..., 0] = 1
    inputs["k_cache"].fill_(-128)[0, :, 0, 0] = torch.tensor([0, 1, 0])
    inputs["q_scale"].fill_(32768), inputs["head_weights"].fill_(32768)
    assert assert_topk_exact(inputs, backend).tolist() == [[1]]


@pytest.mark.parametrize("length", [37, 4133])
def test_equal_keys_tie_wherever_they_lie(length, backend, device):
    skip_if_interpreted(backend, slow=length > 37)
    inputs = make_search(Search(((8, length),), top_k=5, heads=64), device)
    for name in CACHES:
        inputs[name][:] = inputs[name][0, 0].clone()
    assert topk_step(backend)(**inputs).tolist() == [[0, 1, 2, 3, 4]] * 8


# Padding, empty input and large counts


@pytest.mark.sanitizer
@pytest.mark.parametrize("page", PAGES)
def test_what_lies_past_a_sequence_has_no_effect(page, backend, device):
    inputs = make_search(replace(EXACT, page=page), device)
    expected, table = assert_topk_exact(inputs, backend), inputs["block_table"]
    for pages, (_, length) in zip(table, EXACT.sequences, strict=True):
        scales = inputs["k_scale_cache"][pages]
        scales.view(-1)[length::2], scales.view(-1)[length + 1 :: 2] = torch.nan, torch.inf
        inputs["k_scale_cache"][pages] = scales
        pages[-(-length // page) :] = 2**31 - 1
    harness.assert_same_bits(topk_step(backend)(**inputs), expected)


@pytest.mark.parametrize("stray", [-1, -7, 15, 2**32])
def test_a_page_out_of_range_holds_no_keys(stray, backend, device):
    inputs = make_search(replace(EXACT, top_k=70, index_dtype=torch.int64), device)
    inputs["block_table"][0, 1] = stray
    got = assert_topk_exact(inputs, backend)
    assert got[2].tolist() == [*range(16), *range(32, 70), *[-1] * 16]


@pytest.mark.parametrize("length", [-1, 0, 81, 2**40])
def test_a_length_out_of_range_pads_its_rows(length, backend, device):
    inputs = make_search(replace(EXACT, index_dtype=torch.int64), device)
    inputs["seq_lens"][0] = length
    assert (assert_topk_exact(inputs, backend)[:3] == -1).all()


@pytest.mark.parametrize(
    ("bounds", "unowned"),
    [([1, 3, 4, 8], [0, 8, 9]), ([-2, 3, 4, 11], [0, 1, 2, *range(4, 10)]), ([0] * 4, range(10))],
)
def test_rows_of_no_sequence_are_padded(bounds, unowned, backend, device):
    inputs = make_search(EXACT, device)
    inputs["cu_seqlens_q"][:] = torch.tensor(bounds)
    got = assert_topk_exact(inputs, backend)
    assert (got == -1).all(1).nonzero()[:, 0].tolist() == list(unowned)


@pytest.mark.parametrize(
    "changes",
    [
        {"sequences": ()},
        {"sequences": ((0, 9),)},
        {"sequences": ((2, 0),)},
        {"sequences": ((65, 65), (0, 0), (3, 3))},
        {"heads": 0},
        {"head_dim": 0},
        {"top_k": 0},
    ],
    ids=str,
)
def test_any_size_may_be_zero(changes, backend, device):
    assert_topk_exact(make_search(replace(EXACT, **changes), device), backend)


@pytest.mark.parametrize("emptied", [(slice(0),), (slice(None), slice(0))], ids=["blocks", "page"])
def test_an_empty_cache_has_no_keys(emptied, backend, device):
    inputs = make_search(EXACT, device)
    inputs |= {name: inputs[name][emptied] for name in CACHES}
    assert (assert_topk_exact(inputs, backend) == -1).all()


def test_counts_past_65535(backend, device):
    sequences = ((0, 1),) * 65536 + ((2, 2),)
    inputs = make_search(Search(sequences, top_k=65537, heads=1, head_dim=4, page=2), device)
    got = topk_step(backend)(**inputs)
    assert got[:, :2].tolist() == [[0, -1], [0, 1]] and (got[:, 2:] == -1).all()


class LargestResult(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


@pytest.mark.backends("torch")
def test_the_matrix_of_scores_never_exists(backend, device):
    """At 640k keys it would take 80 MiB here."""
    inputs = make_search(Search(((32, 655360),), 2048, heads=2, head_dim=4, page=128), device)
    with LargestResult() as largest:
        indices = topk_step(backend)(**inputs)
    assert largest.nbytes <= 4 << 20
    checks.check_selection(indices, inputs, every=31)


@pytest.mark.gpu
def test_scratch_stays_under_256_mib(backend, device):
    inputs = make_search(Search(((256, 655360),), 2048, heads=64, page=128), device)
    assert harness.scratch_bytes(topk_step(backend), inputs) < 256 << 20
    checks.check_selection(topk_step(backend)(**inputs), inputs, every=31)
