"""The indexer gives the same bits however it is run."""

import copy

import pytest
import torch

import tilewright
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.indexer_support import (
    assert_prolog_right,
    interpreted,
    on_prolog_backends,
    on_topk_backends,
    pack,
    prolog_step,
    run_prolog,
    skip_if_interpreted,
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
    harness.assert_follows_stream(packed_step(inputs, backend), inputs)


@pytest.mark.gpu
@on_topk_backends
def test_the_topk_follows_the_stream(backend, device):
    harness.assert_follows_stream(topk_step(backend), make_search(Search(), device))
