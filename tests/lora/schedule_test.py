"""A CUDA call may launch several schedules. Whatever the plan, one of them does all the work."""

import itertools

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from kernels.lora.cases import Case
from tests import harness
from tests.lora import support as lora
from tilewright.ops.lora.cuda import clusters, config, launch
from tilewright.ops.lora.cuda.config import Decode, PrefillExpand, PrefillShrink, Work
from tilewright.ops.lora.table import TILE_SIZES

each_op = pytest.mark.parametrize("op", ["shrink", "expand", "apply"])


def choose(work, *, num_sms=132, batch_invariant=False):
    device = config.Device(num_sms)
    return config.choose(work, device, vectorised=True, batch_invariant=batch_invariant)


def work_of(case):
    """What `lora_apply` has to do, given no `ranks`."""
    return Work(case.tokens, case.adapters, case.k, sum(case.widths), case.rank, len(case.widths))


def working(steps, sizes):
    """The steps whose predicates hold, when the adapters in use have so many tokens each."""
    small, large = (sum(-(-size // tile) for size in sizes) for tile in TILE_SIZES)

    def is_open(step):
        dense = small >= step.predicate.slope * large / 4 + step.predicate.bias
        in_range = step.predicate.least <= (large if dense else small) <= step.predicate.most
        return in_range and dense != isinstance(step, Decode)

    return [step for step in steps if is_open(step)]


def team(steps, sizes):
    """The blocks that split a small tile's K."""
    (step,) = working(steps, sizes)
    dealt = clusters.power_of_two_below(step.blocks // sum(-(-size // 16) for size in sizes))
    return min(step.cluster, max(dealt, step.blocks_per_tile))


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    lora.shapes,
    st.lists(st.tuples(st.integers(1, 64), st.integers(1, 20) | st.integers(1, 700)), min_size=1),
    st.sampled_from([0, 1, 100]),
    st.sampled_from([0, 500, 20_000]),
    st.sampled_from([16, 78, 132]),
    st.booleans(),
)
def test_one_schedule_takes_any_plan(shape, runs, idle_slots, base_tokens, num_sms, invariant):
    sizes = [size for adapters, size in runs[:3] for _ in range(adapters)]
    work = Work(sum(sizes) + base_tokens, len(sizes) + idle_slots, *shape)
    steps = choose(work, num_sms=num_sms, batch_invariant=invariant)
    prefill = [PrefillExpand] if work.k is None else [PrefillShrink, PrefillExpand]
    assert [type(step) for step in working(steps, sizes)] in ([Decode], prefill)
    for step in steps:
        if isinstance(step, Decode):  # the kernel deals with shifts
            assert max(step.cluster, step.blocks_per_tile) <= step.useful_blocks
            assert step.blocks_per_tile.bit_count() == step.useful_blocks.bit_count() == 1


@hypothesis.given(lora.shapes)
def test_the_invariant_order_depends_only_on_the_weights(shape):
    (order,) = {
        step.sum_order
        for tokens in (1, 33, 700, 40_000)
        for adapters in (1, 128)
        for step in choose(Work(tokens, adapters, *shape), batch_invariant=True)
    }
    assert order.chains * order.chain_k >= max(shape[0] or 0, 1)


@hypothesis.given(lora.shapes, st.sampled_from([1, 33, 700]), st.sampled_from([1, 8, 128]))
def test_an_invariant_cluster_has_warps_for_its_chains(shape, tokens, adapters):
    work = Work(tokens, adapters, *shape)
    for step in choose(work, batch_invariant=True):
        if isinstance(step, Decode) and work.k is not None:
            for team in (step.cluster, min(step.cluster, step.blocks_per_tile)):
                ways, left = divmod(step.sum_order.chains, team)
                assert left == 0
                assert 1 <= ways * min(work.rank_groups, 8) <= 8


def test_idle_slots_do_not_decide_the_kernel():
    def taken(tokens, sizes):
        return working(choose(Work(tokens, 128, 4096, 6144, 64, 3)), sizes)[0]

    assert taken(64, [32, 32]).cluster > taken(64, [1] * 64).cluster
    assert isinstance(taken(2048, [1024, 1024]), PrefillShrink)
    assert isinstance(taken(2048, [16] * 128), Decode)


def test_the_fewer_the_adapters_in_use_the_larger_their_teams():
    steps = choose(Work(32, 32, 14336, 4096, 64, 1))
    assert [team(steps, [1] * adapters) for adapters in (32, 20, 12)] == [4, 8, 16]


@pytest.mark.parametrize("tokens", [200, 257, 384])
def test_two_busy_adapters_among_many_slots_get_large_teams(tokens):
    steps = choose(Work(tokens, 128, 8192, 2560, 64, 3))
    assert team(steps, [tokens // 2] * 2) >= 8


@pytest.mark.parametrize("invariant", [False, True])
def test_one_token_takes_one_fast_path_launch_of_a_large_cluster(invariant):
    work = Work(1, 128, 14336, 4096, 16, 1)
    (step,) = choose(work, batch_invariant=invariant)
    assert step.takes_fast_path(work)
    assert step.cluster == 16


@pytest.mark.parametrize(
    "work",
    [
        pytest.param(Work(1, 128, None, 8192, 64, 1), id="no shrink"),
        pytest.param(Work(1, 128, 28672, 0, 64, 1), id="no expand"),
        pytest.param(Work(1, 128, 28672, 8192, 128, 1), id="a large rank"),
        pytest.param(Work(2048, 128, 4096, 6144, 64, 3), id="a predicate"),
        pytest.param(Work(2048, 32, 1024, 1024, 64, 1), id="a predicate alone"),
    ],
)
@pytest.mark.parametrize("invariant", [False, True])
def test_the_fast_path_gets_no_work_that_it_lacks_the_code_for(work, invariant):
    steps = choose(work, batch_invariant=invariant)
    is_fast = {step.takes_fast_path(work) for step in steps if isinstance(step, Decode)}
    assert is_fast == {False}


# For each case, batches that between them meet every predicate: the tokens of each adapter in use.
PREDICATED = {
    Case(1100, 1, 80, 64, 8192, (512, 264, 8)): [
        [1, 17],
        [3] * 20,
        [2] * 40,
        [13] * 80,
        [700, 1, 300],
    ],
    Case(2400, 1, 80, 64, 64, (16_384,)): [[1, 17], [3] * 20, [1700, 1, 300]],
    Case(64, 1, 64, 64, 8192, (264, 8, 8)): [[1, 17], [3] * 20, [1] * 64],
    Case(6200, 1, 2, 64, 2048, (264,)): [[130, 1], [3000, 3100]],
}


def batch(case, sizes):
    ids = [adapter for adapter, size in enumerate(sizes) for _ in range(size)]
    return torch.tensor(ids + [-1] * (case.tokens - len(ids)))[torch.randperm(case.tokens)]


@pytest.mark.parametrize("case", PREDICATED, ids=str)
def test_the_batches_open_every_gate(case):
    steps = choose(work_of(case))
    assert len(steps) > 1
    assert {step for sizes in PREDICATED[case] for step in working(steps, sizes)} == set(steps)


@pytest.mark.parametrize("op", ["shrink", "expand"])
def test_a_lone_op_changes_kernels_between_the_batches_of_a_case(op):
    def kinds(case, sizes):
        work = work_of(case)._replace(**{"columns": 0} if op == "shrink" else {"k": None})
        return isinstance(working(choose(work), sizes)[0], Decode)

    assert any(len({kinds(case, sizes) for sizes in PREDICATED[case]}) == 2 for case in PREDICATED)


@harness.cuda_kernels
@pytest.mark.parametrize("case", PREDICATED, ids=str)
def test_every_schedule_is_right(case, backend, device):
    for sizes in PREDICATED[case]:
        lora.assert_right(lora.mixed_inputs(case, device, ids=batch(case, sizes)), backend)


@harness.cuda_kernels
@each_op
@pytest.mark.parametrize("case", PREDICATED, ids=str)
def test_one_graph_replays_every_schedule(case, op, backend, device):
    idle = lora.mixed_inputs(case, device, ids=batch(case, []))
    later = [
        {**idle, "ids": lora.indices(batch(case, sizes), device)} for sizes in PREDICATED[case]
    ]
    harness.assert_graph_replays(lora.make_step(op, backend, idle), idle, *later)


@harness.cuda_kernels
@pytest.mark.parametrize("sizes", [[], [1], [17, 3], [2] * 19, [1] * 33, [1] * 64], ids=len)
def test_idle_clusters_join_the_tiles_that_exist(sizes, backend, device):
    case = Case(64, 1, 64, 16, 1024, (16_384, 8))
    (step,) = choose(work_of(case))
    assert step.useful_blocks > 2 * step.blocks_per_tile
    lora.assert_right(lora.mixed_inputs(case, device, ids=batch(case, sizes)), backend)


@harness.cuda_kernels
@pytest.mark.parametrize("cluster", [pytest.param(8, marks=pytest.mark.sanitizer), 16])
@pytest.mark.parametrize("rank", [16, 136])
@pytest.mark.parametrize("sizes", [[1], [17, 3] * 5, [1] * 31], ids=len)
def test_teams_share_a_cluster_with_each_other_and_with_idle_blocks(
    sizes, rank, cluster, backend, device, monkeypatch
):
    """At the larger rank, the teams of a cluster take different numbers of passes."""
    monkeypatch.setattr(clusters, "choose", lambda *_: (clusters.Launch(cluster, cluster // 4),))
    lora.forget_signatures(monkeypatch)
    case = Case(100, 1, 31, rank, 1024, (136, 8, 8))
    inputs = lora.mixed_inputs(case, device, ids=batch(case, sizes))
    lora.assert_right(inputs, backend, ops=("shrink", "apply"))


@harness.cuda_kernels
def test_expand_blocks_take_several_turns(backend, device):
    case = Case(1600, 1, 16, 64, 64, (32_000, 8))
    *_, expand = choose(work_of(case))
    assert expand.blocks * expand.spans_per_block < 16 * (32_000 // 128)  # there are 16 tiles
    inputs = lora.mixed_inputs(case, device, ids=batch(case, [400] * 4))
    lora.assert_right(inputs, backend, ops=("apply",))


@harness.cuda_kernels
@pytest.mark.parametrize("op", lora.OPS)
@pytest.mark.parametrize(
    "case",
    [
        Case(300, 1, 4, 8, 72, (64,)),
        Case(300, 1, 4, 16, 4096, (264,), torch.float16),
        Case(300, 1, 4, 16, 8200, (136, 8, 8)),
        Case(300, 1, 4, 24, 1024, (136, 8)),
        Case(300, 1, 4, 64, 14336, (264,), torch.float16),
        Case(300, 1, 4, 136, 2048, (136, 264, 8)),
        Case(300, 1, 4, 64, 4104, (136, 264, 8)),
        *(Case(300, 1, 4, rank, 1024, (136, 8), torch.float16) for rank in (8, 24, 136)),
    ],
    ids=str,
)
def test_both_kinds_of_kernel_give_the_invariant_bits(case, op, backend, device, monkeypatch):
    inputs, results = lora.mixed_inputs(case, device), []
    few = 2  # SMs, which so few tiles fill in wide blocks
    for predicate, sms in (
        (config.NEVER_DENSE, 132),
        (config.ALWAYS_DENSE, 132),
        (config.ALWAYS_DENSE, few),
    ):
        monkeypatch.setattr(config, "density_predicate", lambda *_, predicate=predicate: predicate)
        monkeypatch.setattr(launch, "count_sms", lambda _, sms=sms: sms)
        lora.forget_signatures(monkeypatch)
        with harness.batch_invariant():
            results.append(lora.result(op, backend, inputs))
            lora.assert_right(inputs, backend, ops=(op,))
    harness.assert_same_bits(results, results[:1] * 3)


@harness.cuda_kernels
@pytest.mark.parametrize("op", ["shrink", "apply"])
@pytest.mark.parametrize("options", [{}, {"ranks": None}], ids=["mixed ranks", "prefetched"])
@pytest.mark.parametrize(
    "case",
    [
        Case(40, 1, 4, 8, 2056, (264,)),
        Case(40, 1, 4, 16, 4096, (136, 8), torch.float16),
        Case(40, 1, 4, 16, 14336, (264,)),
        Case(40, 1, 4, 24, 1024, (136, 8)),
        Case(40, 1, 4, 64, 2048, (16_384,)),
    ],
    ids=str,
)
def test_every_cluster_gives_the_invariant_bits(case, options, op, backend, device, monkeypatch):
    inputs, results = lora.mixed_inputs(case, device, **options), []
    sizes = config._invariant_clusters(work_of(case))
    assert len(sizes) > 1
    for cluster, takes_fast_path in itertools.product(
        sizes, [Decode.takes_fast_path, lambda *_: False]
    ):
        monkeypatch.setattr(config, "_invariant_clusters", lambda _, only=(cluster,): only)
        monkeypatch.setattr(Decode, "takes_fast_path", takes_fast_path)
        lora.forget_signatures(monkeypatch)
        with harness.batch_invariant():
            results.append(lora.result(op, backend, inputs))
            lora.assert_right(inputs, backend, ops=(op,))
        harness.assert_same_bits(results[-1], results[0])


RECLUSTERED, KEPT = Case(32, 1, 32, 16, 8192, (264,)), 3


def full_and_sparse(device):
    """Two batches that share their first `KEPT` tokens, and take clusters of different sizes."""
    ids = torch.arange(RECLUSTERED.tokens)
    full = lora.mixed_inputs(RECLUSTERED, torch.device("cpu"), ids=ids, ranks=None)
    sparse = {**full, "ids": lora.indices(ids.where(ids < KEPT, -1), "cpu")}
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (full, sparse))


@harness.cuda_kernels
@pytest.mark.parametrize("op", ["shrink", "apply"])
def test_a_token_keeps_its_invariant_bits_when_its_batch_changes_the_cluster(op, backend, device):
    """Only the shrink's fp32 shows the order of the sums: `apply` rounds the difference away."""
    with harness.batch_invariant():
        results = [lora.result(op, backend, inputs) for inputs in full_and_sparse(device)]
    harness.assert_same_bits(*(result[..., :KEPT, :] for result in results))


@pytest.mark.parametrize("columns", [0, sum(RECLUSTERED.widths)], ids=["shrink", "apply"])
def test_those_batches_take_different_clusters(columns):
    steps = choose(work_of(RECLUSTERED)._replace(columns=columns), batch_invariant=True)
    assert [team(steps, [1] * tokens) for tokens in (RECLUSTERED.tokens, KEPT)] == [4, 8]


@pytest.mark.parametrize("change", [{"chains": 64}, {"bundles": 4}, {"bundles": 1}], ids=str)
def test_those_batches_tell_one_order_of_sums_from_another(change):
    """A cluster of 8 that took its fastest order would have 64 chains."""
    inputs, _ = full_and_sparse("cpu")
    x, a = inputs["x"][:KEPT].double(), torch.cat(inputs["a"], dim=1)[:KEPT].double()
    terms = x[:, None] * a

    def hidden(order):
        chains = terms.unflatten(-1, (order.chains, -1)).sum(-1).float()
        sums = sum(chains.split(order.bundles, dim=-1))
        while sums.shape[-1] > 1:
            sums = sums[..., 0::2] + sums[..., 1::2]
        return sums[..., 0] * inputs["scale"][:KEPT, None]

    order = config._invariant_order(work_of(RECLUSTERED))
    assert (hidden(order) != hidden(order._replace(**change))).float().mean() > 0.25
