"""QK-norm + RoPE gives the same bits in any batch, compiled, and straight after other kernels."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch

from kernels.qknorm_rope.cases import PATHS, make_inputs, some_tokens
from tests import harness
from tests.qknorm_rope.support import EVERYTHING, READ, ROTATE, STORE, check, of_size


def test_a_call_keeps_nothing_of_the_last_but_its_shapes(step, device):
    for seed, number in enumerate((0.5, 2, 0.125)):
        floats = dict.fromkeys(("eps", "weight_offset", "k_scale", "v_scale"), number)
        check(step, make_inputs(replace(PATHS["store_fp8"], tokens=2), device, seed) | floats)


@harness.kernels_only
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


@pytest.mark.parametrize("case", [ROTATE, EVERYTHING], ids=["rotate", "store"])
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


@harness.gpu_kernels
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


@harness.gpu_kernels
@pytest.mark.parametrize("path", ["qwen3", "store_bf16", "store_d70"])
def test_back_to_back_calls_on_the_same_tokens_keep_their_order(step, device, path):
    inputs = make_inputs(replace(PATHS[path], tokens=2048, q_heads=32, k_heads=8), device)

    def chain(between, **inputs):
        torch.cuda._sleep(2_000_000)
        for last in (2048, 1, 1, 128, 2048, 128, 1, 2048):
            step(**some_tokens(inputs, slice(-last, None)))
            between()

    harness.assert_chain_keeps_its_order(chain, inputs)
