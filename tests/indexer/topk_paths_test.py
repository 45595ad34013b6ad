"""The paths of the top-k's GPU kernels, what they decline, and how they run on a GPU."""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.indexer import cases, checks
from kernels.indexer.inputs import Search, make_search
from tests import harness
from tests.indexer.support import assert_topk_exact, topk_step
from tilewright.ops.indexer.topk import api, scratch
from tilewright.ops.indexer.topk import cuda as topk
from tilewright.ops.indexer.topk.triton import config

pytestmark = harness.kernels_only


def one_query(scores, top_k, device):
    """A query that gives these scores to its keys, which lie in order in pages of 64."""
    inputs = make_search(Search(((1, len(scores)),), top_k, heads=1, head_dim=16, page=64), device)
    for name in ("q", "k_cache"):
        inputs[name].zero_()[..., 0] = 1
    inputs["q_scale"].fill_(1), inputs["head_weights"].fill_(1)
    inputs["block_table"] = inputs["block_table"].sort().values
    inputs["k_scale_cache"].view(-1)[: len(scores)] = scores
    return inputs


def force_cluster(blocks, monkeypatch):
    choose = topk.choose
    monkeypatch.setattr(topk, "choose", lambda *sizes: choose(*sizes)._replace(cluster=blocks))
    monkeypatch.setattr(api.TOPK, "_launches", {})


# Each row is longer than Triton's shortlist, and 17 in a row than what a CUDA block holds.
POSITIONS = torch.arange(2200)
NOISE = torch.randn(2200, generator=torch.Generator().manual_seed(0))
ROWS = {
    "noise": NOISE,
    "negative": -NOISE.abs(),
    "rising": POSITIONS // 2,
    "close": 1 + NOISE.abs() / 64,  # their leading bits agree
    "equal": torch.ones(2200),
    "minus_infinity": torch.where(POSITIONS % 50 == 0, NOISE, -torch.inf),
    "few_values": POSITIONS % 2 + (POSITIONS % 97 == 0),
    # The best keys share their maxima, so that the floor falls among ties.
    "periodic": torch.where(POSITIONS % 1024 < 200, NOISE.abs() + 1, 0),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_longer_than_the_shortlist(name, backend, device):
    assert config.select_tiles(300).shortlist == 1024
    assert_topk_exact(one_query(ROWS[name], 300, device), backend)
    if harness.ON_GPU:
        for top_k in (300, 9001):
            assert_topk_exact(one_query(ROWS[name].repeat(17)[3:], top_k, device), backend)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize("cluster", [1, 2, 16])
def test_such_rows_in_clusters_of_any_size(cluster, name, backend, device, monkeypatch):
    force_cluster(cluster, monkeypatch)
    for top_k in (300, 9001):
        assert_topk_exact(one_query(ROWS[name].repeat(14)[3:], top_k, device), backend)


@pytest.mark.backends("cuda")
@pytest.mark.sanitizer
@pytest.mark.parametrize("cluster", [1, 4])
@pytest.mark.parametrize("bias", [-9, 0, 9])
def test_a_sample_that_misleads(bias, cluster, backend, device, monkeypatch):
    """A lone block samples a quarter of the keys here, which all score `bias` more."""
    force_cluster(cluster, monkeypatch)
    scores = NOISE.repeat(15)[:32768] + bias * (torch.arange(32768) & 36 == 0)
    assert_topk_exact(one_query(scores, 2048, device), backend)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_cache_that_repeats_its_codes_by_a_stride_of_zero(dim, backend, device):
    inputs = make_search(Search(page=64, exact=True), device)
    inputs["k_cache"] = inputs["k_cache"].narrow(dim, 0, 1).expand_as(inputs["k_cache"])
    assert_topk_exact(inputs, backend)


@pytest.mark.parametrize("pages", [0, 2, 30])
def test_a_long_row_with_few_pages_in_the_cache(pages, backend, device):
    inputs = one_query(NOISE.repeat(17 if harness.ON_GPU else 1), 300, device)
    inputs["block_table"][0, : inputs["block_table"].shape[1] - pages] = -1
    assert_topk_exact(inputs, backend)


@pytest.mark.parametrize("top_k", [8300, 8500])
def test_a_top_k_past_the_largest_shortlist(top_k, backend, device):
    assert_topk_exact(one_query(NOISE.repeat(4)[:8400], top_k, device), backend)


@pytest.mark.parametrize("heads", [32, 64])
def test_the_prefill_tiles_hold_rows_of_several_sequences(heads, backend, device):
    """Most of the rows belong to no sequence, which keeps the interpreter's work small."""
    search = Search(((5, 200), (1, 70), (251, 1)), heads=heads, page=64, exact=True)
    assert_topk_exact(make_search(search, device), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, 40])
@pytest.mark.parametrize(("heads", "page"), [(20, 48), (50, 7), (64, 256)])
def test_blocks_that_take_many_keys_of_unequal_sequences(heads, page, new, backend, device):
    sequences = ((new, 9000), *[(1, 700), (2, 1300), (1, 129)] * 40)
    assert_topk_exact(
        make_search(Search(sequences, 100, heads, page=page, exact=True), device), backend
    )


@pytest.mark.gpu
@pytest.mark.backends("cuda")
def test_prefills_that_follow_long_decodes_in_one_block(backend, device):
    """A decode's stages are dealt among the consumers, and all of them take each of a prefill's."""
    search = Search(((1, 100_000), (6, 700)) * 30, 100, heads=64, page=64, exact=True)
    inputs = make_search(search, device)
    assert_topk_exact(inputs, backend)
    first, *others = (tilewright.indexer_topk(**inputs, backend=backend) for _ in range(50))
    assert all(other.equal(first) for other in others)


@pytest.mark.backends("cuda")
@pytest.mark.sanitizer
@pytest.mark.parametrize(("new", "page"), [(1, 7), (7, 64), (3, 16)])
def test_few_blocks_go_round_their_rings(new, page, backend, device, monkeypatch):
    choose = topk.choose
    monkeypatch.setattr(topk, "choose", lambda *sizes: choose(*sizes[:-1], num_sms=1))
    monkeypatch.setattr(api.TOPK, "_launches", {})
    search = Search(((new, 8400), (1, 700)), 100, heads=50, head_dim=16, page=page, exact=True)
    assert_topk_exact(make_search(search, device), backend)


@pytest.mark.parametrize("rows", [1, 5])
def test_rows_go_in_batches_that_fit_the_scratch(rows, backend, device, monkeypatch):
    monkeypatch.setattr(scratch, "SCRATCH_BYTES", rows * (5000 if backend == "triton" else 512))
    monkeypatch.setattr(api.TOPK, "_launches", {})
    assert_topk_exact(make_search(Search(heads=64, exact=True), device), backend)


def test_a_querys_keys_do_not_depend_on_its_batch(backend, device):
    """Every key holds the same codes in another order, so rounding alone decides."""
    search = Search(((300 if harness.ON_GPU else 4, 400),), top_k=100, heads=64, page=64)
    inputs = make_search(search, device)
    inputs["q"][:] = torch.eye(64, 128)
    inputs["q_scale"].fill_(0.3), inputs["head_weights"].fill_(0.7)
    inputs["k_scale_cache"].fill_(1)
    orders = torch.rand(*inputs["k_cache"].shape[:3], 64).argsort()
    inputs["k_cache"][..., :64] = torch.randint(128, [64])[orders]
    last = {name: inputs[name][-1:] for name in ("q", "q_scale", "head_weights")}
    last["cu_seqlens_q"] = inputs["cu_seqlens_q"].clamp_max(1)
    with harness.batch_invariant():
        whole, alone = topk_step(backend)(**inputs), topk_step(backend)(**inputs | last)
    harness.assert_same_bits(alone, whole[-1:])


# What is declined


@pytest.mark.backends("cuda")
@pytest.mark.parametrize(("heads", "head_dim"), [(65, 8), (1, 130)])
def test_sizes_past_cudas_tiles_are_left_to_triton(heads, head_dim, backend, device):
    reason = f"up to 64 heads of up to 128 values, and got {heads} of {head_dim}"
    inputs = make_search(Search(heads=heads, head_dim=head_dim, exact=True), device)
    harness.assert_refused(topk_step(backend), inputs, ValueError, reason)
    assert_topk_exact(inputs, None)


def test_a_row_of_scores_past_the_scratch_is_declined(backend, device):
    inputs = make_search(Search(), device)
    inputs["block_table"] = inputs["block_table"][:, :1].expand(-1, (1 << 21) + 1)
    with pytest.raises(ValueError, match="up to 33554432 keys in a sequence, and got 33554448"):
        topk_step(backend)(**inputs)


# On a GPU


@pytest.mark.gpu
@pytest.mark.parametrize("new", [2, 200])
def test_the_topk_replays_from_a_graph_and_repeats(new, backend, device):
    search = cases.deepseek_search(2, new, 9000)
    idle, busy = make_search(search, device), make_search(search, device, seed=1)
    idle["seq_lens"].zero_()
    uneven = make_search(replace(search, sequences=((1, 9000), (2 * new - 1, 700))), device, seed=2)
    harness.assert_graph_replays(topk_step(backend), idle, busy, uneven)
    harness.assert_never_syncs(topk_step(backend), busy)
    harness.assert_repeatable(topk_step(backend), busy, 40)
    checks.check_selection(topk_step(backend)(**uneven), uneven, every=7)
