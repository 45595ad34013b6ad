"""The gated delta rule gives the same bits however it is run, and does no hidden work."""

from functools import partial
from itertools import accumulate, pairwise

import pytest
import torch

import tilewright
from kernels.gated_delta_rule import cases
from kernels.gated_delta_rule.cases import BENCHMARK_CASES, BENCHMARKS, RAW, Case, decoding
from tests import harness
from tests.gated_delta_rule import support
from tests.gated_delta_rule.support import BF16, PER_TOKEN, assert_close, make, planned
from tests.harness import settings


def bounds_of(lengths):
    return [0, *accumulate(lengths)]


# The same bits


@pytest.mark.gpu
def test_slow_first_touches_of_the_outputs_change_nothing(step, device):
    """Stores to fresh memory hold up a block's other accesses, which shows a missing fence."""
    inputs = make(Case(lengths=(300,) * 24, heads=4, value_heads=16), device)
    expected = harness.outcome(step, inputs)
    for _ in range(20):
        torch.cuda.empty_cache()
        harness.assert_same_bits(harness.outcome(step, inputs), expected)


@harness.kernels_only
@support.half_dtypes
@pytest.mark.parametrize("raw", [{}, RAW], ids=["plain", "raw"])
def test_a_sequences_bits_do_not_depend_on_its_batch(step, device, dtype, raw):
    """On a GPU, alone and in the batch are on both sides of every way of splitting the work."""
    lengths, heads = (3, 66), 1
    if harness.ON_GPU:
        lengths, heads = (37, 12400, 0, 2500, 1, 4096, 130, 64, 8193, 200), 8
    case = Case(lengths, value_heads=heads, dtype=dtype, decay=1e-3, beta_shift=-2.0, **raw)
    inputs = make(case, device)
    with harness.batch_invariant():
        o, final = step(**inputs)
        harness.assert_same_bits(step(**planned(inputs)), (o, final))
        del inputs["cu_seqlens"]
        got, expected = [], []
        for n, (first, end) in enumerate(pairwise(bounds_of(lengths))):
            dense = support.some_tokens(inputs, slice(first, end))
            dense["initial_state"] = inputs["initial_state"][n : n + 1]
            twice = {name: torch.cat([dense[name]] * 2) for name in (*PER_TOKEN, "initial_state")}
            plan = tilewright.GatedDeltaPlan.build([0, end - first], device)
            for call in (dense, dense | twice, dense | {"plan": plan}):
                got.append([x[-1] for x in step(**call)])
                expected.append([o[0, first:end], final[n]])
    harness.assert_same_bits(got, expected)


@pytest.mark.backends("cuda")
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("heads", [1, 8, 16])
def test_long_sequences_among_hundreds_of_short_ones(step, device, heads, invariant):
    """The long ones have pieces of differing lengths, and one of them is padding."""
    long = {0: 2700, 31: 14001, 32: 5000, 300: 3000, 511: 4100, 512: 2600, 540: 9000}
    lengths = tuple(long.get(n, n % 3) for n in range(550))
    case = Case(lengths, value_heads=heads, state="pool", final=True, decay=1e-3, beta_shift=-3.0)
    inputs = support.with_padding(make(case, device), 32)
    bounds, rows, start = bounds_of(lengths), inputs["state_indices"], inputs["initial_state"]
    with harness.batch_invariant(invariant):
        o, final = harness.outcome(step, inputs)["returned"]
        harness.assert_same_bits(harness.outcome(step, planned(inputs))["returned"], (o, final))
        del inputs["cu_seqlens"]
        for n in (*long, 1, 548):
            tokens = slice(bounds[n], bounds[n + 1])
            alone = support.some_tokens(inputs, tokens)
            alone |= {"state_indices": rows[n : n + 1], "initial_state": start.clone()}
            got = o[:, tokens], final[n : n + 1]
            for result, right, axes in zip(got, support.oracle(alone), (1, 2), strict=True):
                assert_close(result, right, cases.PREFILL_TOLERANCE[BF16], axes)
            if invariant:
                harness.assert_same_bits(got, step(**alone))


@pytest.mark.backends("cuda")
def test_a_dense_batch_whose_pieces_take_several_waves(step, device):
    case = Case((4100,) * 5, packed=False, value_heads=8, final=True, decay=1e-3, beta_shift=-3.0)
    inputs = make(case, device)
    with harness.batch_invariant():
        o, final = support.check(step, inputs)
        last = {name: inputs[name][-1:] for name in (*PER_TOKEN, "initial_state")}
        harness.assert_same_bits(step(**inputs | last), (o[-1:], final[-1:]))


@harness.kernels_only
@pytest.mark.parametrize("v_first", [False, True])
def test_a_decode_steps_bits_do_not_depend_on_its_batch(step, device, v_first):
    batch, heads = (150, 8) if harness.ON_GPU else (3, 1)
    case = decoding(batch, 2, value_heads=heads, state="pool", v_first=v_first, **RAW)
    inputs = make(case, device)
    with harness.batch_invariant():
        whole = harness.outcome(step, inputs)
        for count in (1, 2, 5, 17, 70) if harness.ON_GPU else (1,):
            last = {name: inputs[name][-count:] for name in (*PER_TOKEN, "state_indices")}
            part, rows = harness.outcome(step, inputs | last), last["state_indices"]
            got, expected = ([x["returned"][0][-count:], x["state"][rows]] for x in (part, whole))
            harness.assert_same_bits(got, expected)


# torch.compile


def layer_on(backend, plan=None):
    """A prefill and then a decode step, on slices of a fused tensor and one pool."""

    def layer(qkv, g, beta, pool, indices, **options):
        q, k, v = qkv.split([1, 1, 2], dim=2)
        options |= {"state_indices": indices, "use_qk_l2norm_in_kernel": True, "backend": backend}
        results = tilewright.chunk_gated_delta_rule(
            q, k, v, g, beta, initial_state=pool, output_final_state=True, plan=plan, **options
        )
        first = [x[0, : indices.shape[0], None] for x in (q, k, v, g, beta)]
        return results, tilewright.recurrent_gated_delta_rule(*first, pool, **options)

    return layer


def layer_inputs(device, lengths):
    size = 128 if harness.ON_GPU else 16
    inputs = make(Case(lengths, key_dim=size, value_dim=size, state="pool", raw_gates=True), device)
    return {name: inputs[name] for name in ("g", "beta", "A_log", "dt_bias")} | {
        "qkv": torch.cat([inputs[name] for name in "qkv"], dim=2),
        "pool": inputs["initial_state"],
        "indices": inputs["state_indices"],
    }


@pytest.mark.usefixtures("plain_inductor")
@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_layer_follows_its_plan(backend, device, compiler):
    plan = tilewright.GatedDeltaPlan(4, 100, device)
    layer = layer_on(backend, plan)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=compiler)
    for lengths in ((3, 2), (1, 4), (4, 0, 5)):
        plan.update(bounds_of(lengths))
        inputs = layer_inputs(device, lengths)
        harness.assert_same_bits(harness.outcome(compiled, inputs), harness.outcome(layer, inputs))


def test_compiling_with_dynamic_shapes(backend, device):
    def layer(initial_state, **inputs):
        shared = initial_state[:1].expand_as(initial_state)  # must not be taken for written
        return tilewright.chunk_gated_delta_rule(**inputs, initial_state=shared, backend=backend)

    batches = [make("plain", device, lengths=x, value_heads=1) for x in ((3, 2), (4, 0, 5))]
    harness.assert_compiles_whole(layer, *batches, dynamic=True)


# Read-backs, streams and graphs


def test_with_a_plan_nothing_is_read_back_or_rebuilt(step, device):
    inputs = planned(make("engine", device, lengths=(2, 2), value_heads=1, final=True))
    expected = harness.outcome(step, inputs)
    with support.nothing_read_back_or_rebuilt():
        got = harness.outcome(step, inputs)
    harness.assert_same_bits(got, expected)


@harness.gpu_kernels
@pytest.mark.parametrize("invariant", [False, True])
def test_a_graph_replays_after_updates_of_its_plan(step, device, invariant):
    inputs = make("engine", device, lengths=(3250,) * 4, final=True, decay=1e-3, beta_shift=-3.0)
    plan = tilewright.GatedDeltaPlan(7, 20000, device)
    plan.update(inputs.pop("cu_seqlens").tolist())
    start, graph = inputs["initial_state"].clone(), torch.cuda.CUDAGraph()
    with harness.batch_invariant(invariant):
        step(**inputs, plan=plan)
        with torch.cuda.graph(graph):
            results = step(**inputs, plan=plan)
        got, expected = [], []
        for lengths in ((0, 0, 13000, 0), (1, 65, 4097, 8837), (12997, 1, 1, 1)):
            inputs["initial_state"].copy_(start)
            fresh = tilewright.GatedDeltaPlan.build(bounds_of(lengths), device)
            eager = harness.outcome(step, inputs | {"plan": fresh})
            expected.append([*eager["returned"], eager["initial_state"]])
            plan.update(bounds_of(lengths))
            graph.replay()
            got.append([x.clone() for x in (*results, inputs["initial_state"])])
    harness.assert_same_bits(got, expected)


@harness.gpu_kernels
@support.both_ops
def test_an_input_written_straight_before_the_call_is_seen(step, device, path):
    inputs = make(path, device, **support.SPLIT if path == "engine" else {})

    def late(name, **inputs):
        source, inputs[name] = inputs[name], torch.zeros_like(inputs[name])
        torch.cuda._sleep(1_000_000)  # so that both kernels are queued before the first starts
        torch.mul(source, 1, out=inputs[name])
        return step(**inputs)

    names = [name for name, x in inputs.items() if torch.is_tensor(x)]
    got = [harness.outcome(partial(late, name), inputs)["returned"] for name in names]
    harness.assert_same_bits(got, [harness.outcome(step, inputs)["returned"]] * len(names))


@harness.gpu_kernels
@pytest.mark.parametrize("length", [70, 4500])
def test_calls_that_feed_each_other_keep_their_order(step, device, length):
    """Each call takes q, k, v and its gates from the last one's output, and all share a pool."""
    case = Case((length,), packed=False, heads=4, value_heads=4, state="pool", **RAW)
    inputs = make(case, device)
    counts = (length, length, 8, 8, 8, length, 8, length)

    def chain(between, q, k, v, g, beta, initial_state, output_final_state, **options):
        outputs = v.new_full((len(counts), *v.shape), support.NAN)
        outputs[:, :, 8:] = v[:, 8:]
        torch.cuda._sleep(4_000_000)
        for count, output in zip(counts, outputs, strict=True):
            x = v[:, :count]
            state = {"state" if count == 8 else "initial_state": initial_state}
            tokens = {"q": x, "k": x, "v": x, "g": x[..., 0], "beta": x[..., 1]}
            step(**tokens, **state, **options, scale=1.0, out=output[:, :count])
            between()
            v = output
        return outputs

    assert harness.assert_chain_keeps_its_order(chain, inputs)["returned"].isfinite().all()


# At a model's sizes


def assert_frugal(step, inputs):
    """Scratch is at most twice the bytes of q, k, v and o."""
    allowed = 2 * sum(inputs[name].nbytes for name in "qkvv")
    results = inputs["v"].nbytes + inputs["initial_state"].nbytes
    assert harness.scratch_bytes(step, inputs) - results <= allowed


@harness.gpu_kernels
@pytest.mark.parametrize("name", [name for name in BENCHMARKS if "327680" not in name])
def test_error_and_scratch_of_the_benchmarks(backend, step, device, name, request):
    if name not in ("prefill_1x2048_h32", "prefill_1x32768_h8_slow_decay", "decode_b16_h32"):
        if not settings.full_grid:
            pytest.skip("needs --full-grid")
        request.getfixturevalue("much_memory")
    workload = BENCHMARKS[name](device)
    inputs = workload.inputs()
    expected = workload.expected(inputs)
    if BENCHMARK_CASES[name].decode:
        assert harness.scratch_bytes(step, inputs) == inputs["v"].nbytes
    else:
        assert_frugal(step, planned(inputs))
    got = workload.ours(tilewright, inputs, backend)()
    assert workload.error(got, expected) <= workload.tolerance


@harness.gpu_kernels
def test_327680_tokens_equal_ten_calls_of_32768(step, device):
    inputs = make(Case((327680,), packed=False, decay=1e-5, beta_shift=-6.0), device)
    assert_frugal(step, inputs)
    o, final = step(**inputs)
    for first in range(0, 327680, 32768):
        tokens = slice(first, first + 32768)
        part, inputs["initial_state"] = step(**support.some_tokens(inputs, tokens))
        assert_close(o[:, tokens], part.double(), cases.PREFILL_TOLERANCE[BF16])
    assert_close(final, inputs["initial_state"].double(), cases.PREFILL_TOLERANCE[BF16], axes=2)
