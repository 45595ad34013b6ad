"""Context parallel, with a real process for each rank. On a GPU, two ranks share the device."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from kernels.gated_delta_rule.cases import PATHS, Case
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, FP16, FP32, PER_TOKEN, assert_right, make, oracle
from tests.harness.execution import copied
from tilewright.ops.gated_delta_rule.api import PARALLEL
from tilewright.ops.gated_delta_rule.parallel import rank as parallel

_SLOW = {"decay": 1e-2, "beta_shift": -2.0}  # so that what enters a piece still shows at its end
PLAIN, ENGINE = Case(**_SLOW), replace(PATHS["engine"], final=True, **_SLOW)
UNEQUAL = Case(key_dim=24, value_dim=40, dtype=FP32, v_first=True, **_SLOW)
DENSE = Case(packed=False, dtype=FP16, state=None, **_SLOW)

# Each job is a case, its group's ranks, and the lengths of the pieces of each of its sequences.
TWO_RANKS = {
    "uneven": (PLAIN, [0, 1], [(66, 3), (0, 5), (4, 0), (0, 0)]),
    "engine": (ENGINE, [0, 1], [(7, 9), (2, 3)]),
    "dense": (DENSE, [0, 1], [(5, 2)] * 2),
    "idle_rank": (PLAIN, [0, 1], [(0, 9)]),
    "no_change": (replace(PLAIN, value_heads=1), [0, 1], [(3, 3)]),
    "one_rank": (replace(PLAIN, value_heads=1), [1], [(9,)]),
}
OTHER_SIZES = {"k_unlike_v": (UNEQUAL, [0, 1], [(9, 20)])}
LONG = {
    "long": (replace(PLAIN, decay=0.0, beta_shift=-4.0), [0, 1], [(2500, 4200), (1, 130)]),
    "bf16_pool": (replace(PATHS["engine_fp16"], **_SLOW), [0, 1], [(70, 130), (0, 0), (5, 5)]),
}
MORE_RANKS = {
    "three": (UNEQUAL, [0, 2, 3], [(70, 0, 131), (1, 64, 2)]),
    "four": (UNEQUAL, [0, 1, 2, 3], [(65, 1, 0, 200), (0, 0, 0, 0), (3, 128, 64, 7)]),
    "four_engine": (ENGINE, [0, 1, 2, 3], [(10, 70, 0, 5), (0, 0, 9, 9), (1, 1, 1, 1)]),
    "one_token": (PLAIN, [0, 1, 2, 3], [(0, 0, 1, 0)]),
}


def jobs_for(backend):
    if harness.ON_GPU:
        return TWO_RANKS | LONG | ({} if backend == "cuda" else OTHER_SIZES)
    return TWO_RANKS | OTHER_SIZES | ({} if backend == "triton" else LONG | MORE_RANKS)


def whole_inputs(name, case, pieces, device):
    inputs = support.with_padding(make(case, device, lengths=tuple(map(sum, pieces))))
    if name == "no_change":  # the initial state must count once, and not once for each rank
        inputs["g"].zero_()
        inputs["beta"].zero_()
        inputs["initial_state"].fill_(1)
    return inputs


def tokens_of(rank, pieces, packed):
    """The places of a rank's tokens along the token axis of the whole call."""
    lengths = [length for sequence in (pieces if packed else pieces[:1]) for length in sequence]
    spans = list(pairwise([0, *accumulate(lengths)]))[rank :: len(pieces[0])]
    return [token for span in spans for token in range(*span)]


def piece_of(inputs, rank, pieces):
    packed = "cu_seqlens" in inputs
    own = {name: inputs[name][:, tokens_of(rank, pieces, packed)] for name in PER_TOKEN}
    if packed:
        bounds = [0, *accumulate(sequence[rank] for sequence in pieces)]
        own["cu_seqlens"] = inputs["cu_seqlens"].new_tensor(bounds)
    return {name: x.clone() if torch.is_tensor(x) else x for name, x in (inputs | own).items()}


def run_ranks(folder, ranks):
    """A rank that fails would leave the others waiting, so it ends them."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-W", "ignore", "-m", "tests.gated_delta_rule.rank", str(folder)]
    processes = [
        subprocess.Popen([*command, str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
        assert statuses == [0] * ranks
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def pretend_to_be_second(monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    monkeypatch.setattr(dist, "all_gather", lambda maps, own, group: [m.copy_(own) for m in maps])


def test_empty_pieces_keep_a_states_bits_at_any_matmul_precision(backend, device):
    states = torch.randn(2, 3, 128, 128, device=device)
    states *= 10 ** torch.empty_like(states).uniform_(-15, 20)
    empty = torch.eye(256, 128, device=device).roll(128, 0).expand(2, 2, 3, -1, -1)
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        chained = parallel.chain(PARALLEL, empty, states, backend)
    finally:
        torch.set_float32_matmul_precision(previous)
    harness.assert_same_bits(chained[:, 1], states)


@pytest.mark.sanitizer
@pytest.mark.backends("cuda", "torch")
@pytest.mark.parametrize(
    ("steps", "heads", "columns"), [(8, 1, 128), (1, 5, 128), (3, 9, 256), (2, 40, 256)]
)
def test_a_chain_of_maps(backend, device, steps, heads, columns):
    maps = torch.randn(steps, 2, heads, 256, 128, device=device).transpose(0, 1) / 11
    start = torch.randn(2, heads, columns, 128, device=device)
    states, expected = parallel.chain(PARALLEL, maps, start, backend), start.double()
    for step, (p, phi) in enumerate(each.double().chunk(2, 2) for each in maps.unbind(1)):
        expected = expected @ phi + torch.nn.functional.pad(p, (0, 0, 0, columns - 128))
        support.assert_close(states[:, step], expected, 5e-7 * (step + 1), axes=2)


@pytest.mark.backends("cuda", "torch")
@pytest.mark.parametrize("poison", [support.NAN, support.INF])
@pytest.mark.parametrize("column", [5, 133], ids=["P", "Phi"])
def test_a_map_that_is_not_finite_shows_in_its_own_state_only(backend, device, poison, column):
    maps = torch.randn(2, 4, 2, 256, 128, device=device) / 11
    start = torch.randn(2, 2, 128, 128, device=device)
    clean = parallel.chain(PARALLEL, maps, start, backend)
    maps[0, 1, 1, column, 7] = poison
    states = parallel.chain(PARALLEL, maps, start, backend)
    assert not states[0, -1, 1, 5].isfinite().any()
    states[0, 1:, 1] = clean[0, 1:, 1]
    harness.assert_same_bits(states, clean)


@pytest.mark.sanitizer
@pytest.mark.parametrize("case", [PLAIN, ENGINE, replace(DENSE, dtype=BF16)])
def test_a_rank_may_cut_its_shares_into_pieces(backend, device, monkeypatch, case):
    """The second of two ranks with the same tokens."""
    pretend_to_be_second(monkeypatch)
    monkeypatch.setattr(parallel, "count_pieces", lambda call: 3)
    lengths = (200, 5) if case.packed else (131,)
    own = support.with_padding(make(case, device, lengths=lengths))
    pieces = [(length, length) for length in lengths]
    twice = [token for span in pairwise([0, *accumulate(lengths)]) for token in [*range(*span)] * 2]
    whole = copied(own) | {name: own[name][:, twice] for name in PER_TOKEN}
    if case.packed:
        whole["cu_seqlens"] *= 2
    before, (o, final) = copied(own), oracle(whole)
    results = support.run(backend, **own, group=dist.ProcessGroup(0, 2))
    assert_right(before, own, *results, (o[:, tokens_of(1, pieces, case.packed)], final))


def test_each_share_is_cut_by_its_own_length(device, monkeypatch):
    pretend_to_be_second(monkeypatch)
    monkeypatch.setattr(parallel, "count_pieces", lambda call: 2)
    inputs = make(replace(PLAIN, value_heads=1), device, lengths=(128, 300, 0))
    with mock.patch.object(parallel, "_starting_from", wraps=parallel._starting_from) as start:
        support.run("torch", **inputs, group=dist.ProcessGroup(0, 2))
    assert start.call_args.args[1].cu_seqlens.tolist() == [0, 64, 128, 256, 428, 428, 428]


def test_the_null_index_names_a_row_of_the_pool_and_not_a_sequence(device, monkeypatch):
    """Two ranks with the same pieces."""
    pretend_to_be_second(monkeypatch)
    step = partial(support.run, "torch", group=dist.ProcessGroup(0, 2))
    inputs = make(ENGINE, device, lengths=(5, 3))
    padded, nulled = (
        harness.outcome(step, inputs | {"state_indices": rows.to(device), "null_index": null})
        for rows, null in ((torch.tensor([2, -1]), -1), (torch.tensor([2, 0]), 0))
    )
    assert padded["returned"][0].any()
    harness.assert_same_bits(nulled["returned"], padded["returned"])


def test_every_rank_matches_the_whole_call(backend, device, tmp_path):
    jobs, wholes, calls = jobs_for(backend), {}, {}
    for number, (name, (case, members, pieces)) in enumerate(jobs.items()):
        wholes[name] = whole_inputs(name, case, pieces, device)
        own = [piece_of(wholes[name], rank, pieces) for rank in range(len(members))]
        calls[name] = (members, own, backend, number % 3 != 0)
    torch.save(calls, tmp_path / "jobs.pt")
    outcomes = run_ranks(tmp_path, 1 + max(max(members) for _, members, _ in jobs.values()))

    for name, (case, members, pieces) in jobs.items():
        print("checking", name)
        o, final = oracle(wholes[name])
        key_dim = wholes[name]["q"].shape[3]
        map_bytes = 4 * len(pieces) * case.value_heads * key_dim * (key_dim + o.shape[3])
        for rank, member in enumerate(members):
            after, results, sent = outcomes[member][name]
            expected = o[:, tokens_of(rank, pieces, case.packed)], final
            assert_right(calls[name][1][rank], after, *results, expected)
            harness.assert_same_bits(results[1], outcomes[members[0]][name][1][1])
            assert sent == [map_bytes] * (len(members) > 1)
