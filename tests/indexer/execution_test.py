"""The indexer gives the same bits however it is run."""

import copy
from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.indexer import cases
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.indexer.support import (
    assert_prolog_right,
    interpreted,
    on_gpu_backends,
    on_prolog_backends,
    on_topk_backends,
    pack,
    prolog_step,
    run_prolog,
    skip_if_interpreted,
    some_tokens,
    topk_step,
    with_weights,
)

pytestmark = on_prolog_backends


def packed_step(inputs, backend):
    """Takes the weights out of `inputs`, and packs them once."""
    w = pack(inputs.pop("w"), backend)
    return lambda **inputs: tilewright.indexer_prolog(**inputs, w=w, backend=backend)


def repeats(backend):
    return 2 if interpreted(backend) else 5 if backend == "ascend" else 200


def test_the_prolog_repeats(backend, device):
    inputs = make_inputs(Case(), device)
    harness.assert_repeatable(packed_step(inputs, backend), inputs, repeats(backend))


@on_topk_backends
def test_the_topk_repeats(backend, device):
    harness.assert_repeatable(topk_step(backend), make_search(Search(), device), repeats(backend))


def test_a_call_leaves_nothing_to_the_next(backend, device):
    for seed, eps in enumerate([1e-6, 9.0, 1e-6]):
        assert_prolog_right(make_inputs(Case(eps=eps), device, seed), backend)


def test_packed_weights_are_a_copy_and_can_be_copied(backend, device):
    inputs = make_inputs(Case(), device)
    expected, w = run_prolog(inputs, backend), pack(inputs["w"], backend)
    for weight in inputs.pop("w"):
        weight.zero_()
    for each in (w, copy.deepcopy(w)):
        got = tilewright.indexer_prolog(**inputs, w=each, backend=backend)
        harness.assert_same_bits(got, expected[:3])


def test_the_torch_back_end_reads_weights_packed_for_any_other(backend, device):
    inputs = make_inputs(Case(), device)
    expected = run_prolog(inputs, "torch")
    got = tilewright.indexer_prolog(**inputs | {"w": pack(inputs["w"], backend)}, backend="torch")
    harness.assert_same_bits(got, expected[:3])


@on_gpu_backends
def test_weights_that_were_packed_for_another_back_end_are_declined(backend, device):
    inputs = make_inputs(Case(), device)
    inputs["w"] = pack(inputs["w"], "torch")
    with pytest.raises(ValueError, match="packed for it, and not for torch"):
        tilewright.indexer_prolog(**inputs, backend=backend)


@pytest.mark.parametrize(
    "mode",
    [lambda device: torch.inference_mode(), lambda device: torch.autocast(device.type)],
    ids=["inference", "autocast"],
)
@on_topk_backends
def test_modes_change_nothing(mode, backend, device):
    calls = [
        (prolog_step(backend), make_inputs(Case(), device)),
        (topk_step(backend), make_search(Search(((4, 999),), top_k=300), device)),
    ]
    for step, inputs in calls:
        with mode(device):
            got = harness.outcome(step, inputs)
        harness.assert_same_bits(got, harness.outcome(step, inputs))


@pytest.mark.parametrize("hadamard", ["dense", None])
def test_the_prolog_passes_opcheck(hadamard, backend, device):
    harness.assert_opcheck(prolog_step(backend), make_inputs(Case(hadamard=hadamard), device))


@on_topk_backends
def test_the_topk_passes_opcheck(backend, device):
    harness.assert_opcheck(topk_step(backend), make_search(Search(), device))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_prolog_compiles_whole(dynamic, backend, device):
    skip_if_interpreted(backend)  # the pair's test covers it
    first, second = (make_inputs(Case(tokens), device) for tokens in (5, 9))
    step = packed_step(with_weights(first, hadamard_k=None), backend)
    del first["w"], second["w"]
    harness.assert_compiles_whole(step, first, second, dynamic=dynamic)


@on_topk_backends
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_pair_compiles_whole(dynamic, backend, device):
    skip_if_interpreted(backend, slow=not dynamic)

    def inputs_of(tokens):
        search = make_search(Search(((tokens, 32),), top_k=8), device)
        paging = [search[name] for name in ("block_table", "seq_lens", "cu_seqlens_q")]
        return make_inputs(Case(tokens), device) | {"paging": paging, "top_k": 8}

    first, second = inputs_of(5), inputs_of(9)
    prolog = packed_step(first, backend)
    del second["w"]

    def step(paging, top_k, **inputs):
        caches = inputs["k_cache"], inputs["k_scale_cache"]
        return tilewright.indexer_topk(*prolog(**inputs), *caches, *paging, top_k, backend=backend)

    harness.assert_compiles_whole(step, first, second, dynamic=dynamic)


@pytest.mark.gpu
def test_the_prolog_follows_the_stream(backend, device):
    inputs = make_inputs(Case(), device)
    step = packed_step(inputs, backend)
    harness.assert_follows_stream(step, inputs)
    harness.assert_runs_in_a_new_thread(step, inputs)


@pytest.mark.gpu
@on_topk_backends
def test_the_topk_follows_the_stream(backend, device):
    harness.assert_follows_stream(topk_step(backend), make_search(Search(), device))
    harness.assert_runs_in_a_new_thread(topk_step(backend), make_search(Search(), device))


def deepseek_prolog(tokens, backend, device):
    """A step, and two sets of inputs. Every slot of the first is padding."""
    case = replace(cases.DEEPSEEK, tokens=tokens)
    idle, busy = (make_inputs(case, device, seed) for seed in (0, 1))
    idle["slots"].fill_(-1)
    w = pack(idle.pop("w"), backend)
    del busy["w"]
    return lambda **inputs: tilewright.indexer_prolog(**inputs, w=w, backend=backend), idle, busy


@pytest.mark.gpu
@on_gpu_backends
@pytest.mark.parametrize("tokens", [8, 100, 512, 2048])
def test_the_prolog_replays_from_a_graph_and_repeats(tokens, backend, device):
    step, idle, busy = deepseek_prolog(tokens, backend, device)
    harness.assert_graph_replays(step, idle, busy)
    harness.assert_never_syncs(step, busy)
    harness.assert_repeatable(step, busy, 200 if tokens <= 100 else 20)


@on_gpu_backends
def test_a_tokens_bits_do_not_depend_on_its_batch(backend, device):
    case = replace(cases.DEEPSEEK, tokens=2100) if harness.ON_GPU else Case(20, 640, heads=1)
    inputs = make_inputs(case, device)
    with harness.batch_invariant():
        whole = assert_prolog_right(inputs, backend)
        for tokens in (slice(7, 8), slice(3, 200), slice(5, 900)):
            part, slots = run_prolog(some_tokens(inputs, tokens), backend), inputs["slots"][tokens]
            harness.assert_same_bits(part[:3], [x[tokens] for x in whole[:3]])
            keys = [[cache.flatten(0, 1)[slots] for cache in both[3:]] for both in (part, whole)]
            harness.assert_same_bits(*keys)
