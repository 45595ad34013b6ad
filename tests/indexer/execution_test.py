"""The indexer gives the same bits however it is run."""

import copy
from dataclasses import replace
from functools import partial

import pytest

import tilewright
from kernels.indexer import cases
from kernels.indexer.inputs import Case, Search, make_inputs, make_search
from tests import harness
from tests.indexer import support
from tests.indexer.support import assert_prolog_right, pack, run_prolog, some_tokens


def test_a_call_leaves_nothing_to_the_next(backend, device):
    for seed, eps in enumerate([1e-6, 9.0, 1e-6]):
        assert_prolog_right(make_inputs(Case(eps=eps), device, seed), backend)


def test_packed_weights_are_a_copy_and_can_be_copied(backend, inputs):
    expected, w = run_prolog(inputs, backend), pack(inputs["w"], backend)
    for weight in inputs.pop("w"):
        weight.zero_()
    for each in (w, copy.deepcopy(w)):
        got = tilewright.indexer_prolog(**inputs, w=each, backend=backend)
        harness.assert_same_bits(got, expected[:3])


def test_the_torch_back_end_reads_weights_packed_for_any_other(backend, inputs):
    expected = run_prolog(inputs, "torch")
    got = tilewright.indexer_prolog(**inputs | {"w": pack(inputs["w"], backend)}, backend="torch")
    harness.assert_same_bits(got, expected[:3])


@pytest.mark.backends("cuda", "triton", "ascend")
def test_weights_that_were_packed_for_another_back_end_are_declined(backend, inputs):
    inputs["w"] = pack(inputs["w"], "torch")
    step = partial(tilewright.indexer_prolog, backend=backend)
    harness.assert_refused(step, inputs, ValueError, "packed for it, and not for torch")


@support.on_topk_backends
def test_the_pair_compiles_whole_with_dynamic_shapes(backend, device):
    def inputs_of(tokens):
        search = make_search(Search(((tokens, 32),), top_k=8), device)
        paging = [search[name] for name in ("block_table", "seq_lens", "cu_seqlens_q")]
        return make_inputs(Case(tokens), device) | {"paging": paging, "top_k": 8}

    first, second = inputs_of(5), inputs_of(9)
    w = pack(first.pop("w"), backend)
    del second["w"]

    def step(paging, top_k, **inputs):
        caches = inputs["k_cache"], inputs["k_scale_cache"]
        queries = tilewright.indexer_prolog(**inputs, w=w, backend=backend)
        return tilewright.indexer_topk(*queries, *caches, *paging, top_k, backend=backend)

    harness.assert_compiles_whole(step, first, second, dynamic=True)


@harness.kernels_only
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
