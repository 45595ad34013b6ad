"""GEMM gives the same bits however it is run, and does no hidden work."""

from unittest import mock

import pytest
import torch

import tilewright
from kernels.gemm.cases import E4M3, FP16, FP32, INT8, Case, fused, make_inputs, some_rows
from tests import harness
from tests.gemm import support
from tests.gemm.support import kernels_only, make_step, on_gpu, result
from tilewright import GemmConfig
from tilewright._runtime import allocation

TINY = fused(Case(3, 16, 32))
CALLS = {
    "decode": (fused(Case(16, 1024, 4096)), None),
    "prefill": (fused(Case(600, 1024, 1024)), None),
    "fp8_decode": (Case(32, 512, 8192, E4M3), None),
    "unaligned": (fused(Case(21, 131, 1027)), None),
    "serial": (fused(Case(200, 256, 4096)), GemmConfig(split_k=5)),
    "parallel": (fused(Case(200, 256, 4096)), GemmConfig(split_k=5, split_k_mode="parallel")),
    "stream_k": (fused(Case(200, 256, 4096)), GemmConfig(split_k_mode="stream_k")),
}
MAX_PARTS = 16  # of a split that the library chooses

each_call = pytest.mark.parametrize("call", CALLS)


def call_inputs(call, device, seed=0):
    case, config = CALLS[call]
    return make_inputs(case, device, seed) | {"config": config}


@pytest.mark.gpu
@each_call
@kernels_only
def test_repeats_give_the_same_bits(call, backend, device):
    inputs = call_inputs(call, device)

    def step(out):
        tilewright.gemm(**inputs | {"out": out}, backend=backend)

    harness.assert_repeatable(step, {"out": inputs["out"]})


def _span(count):
    """In the interpreter, rows keep their place in a tile: NumPy's product depends on it."""
    start = count // 3 + 1 if harness.ON_GPU else 64
    return slice(start, start + count)


@kernels_only
@pytest.mark.parametrize(
    "case",
    [
        Case(70, 16, 1040, out=FP32),
        on_gpu(Case(4096, 1024, 4096)),
        on_gpu(Case(4096, 1024, 4096, out=FP32)),
        on_gpu(Case(4096, 256, 14336, FP16)),
        on_gpu(Case(4096, 1024, 4096, E4M3, out=FP32)),
        on_gpu(Case(4096, 256, 2048, b=INT8)),
        on_gpu(Case(4096, 256, 1024, FP32)),
        on_gpu(Case(4096, 256, 1024, FP32, allow_tf32=True)),
        on_gpu(Case(4096, 131, 1027)),
        on_gpu(Case(4096, 256, 1024, out=FP32, layouts="crcc")),
    ],
    ids=str,
)
def test_batch_invariance(case, backend, device):
    inputs = make_inputs(fused(case), device)
    counts = (1, 2, 7, 16, 17, 33, 64, 100, 128, 129, 512, 1000, 2049) if harness.ON_GPU else (1, 6)
    spans = [_span(count) for count in counts]
    with harness.batch_invariant():
        whole = result(inputs, backend)
        support.assert_near_oracle(whole, inputs)
        parts = [result(some_rows(inputs, span), backend) for span in spans]
    harness.assert_same_bits(parts, [whole[span] for span in spans])


@kernels_only
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_batch_invariance_with_a_fixed_split(mode, backend, device):
    case = Case(700, 256, 4096) if harness.ON_GPU else Case(70, 16, 400, out=FP32)
    config = GemmConfig(split_k=3, split_k_mode=mode)
    inputs = make_inputs(fused(case), device) | {"config": config}
    with harness.batch_invariant():
        whole, part = result(inputs, backend), result(some_rows(inputs, _span(3)), backend)
    harness.assert_same_bits(part, whole[_span(3)])


@kernels_only
def test_a_product_has_the_same_bits_alone_and_in_a_batch(backend, device):
    case = Case(16, 512, 4096, batch=40) if harness.ON_GPU else Case(4, 16, 1040, out=FP32, batch=2)
    inputs = make_inputs(case, device)
    with harness.batch_invariant():
        alone = result(inputs | {name: inputs[name][1] for name in ("a", "b", "out")}, backend)
        harness.assert_same_bits(alone, result(inputs, backend)[1])


@pytest.mark.gpu
@each_call
@kernels_only
def test_a_graph_replays_on_new_contents(call, backend, device):
    captured, *later = (call_inputs(call, device, seed) for seed in range(3))
    harness.assert_graph_replays(make_step(backend), captured, *later)


@pytest.mark.gpu
@each_call
@kernels_only
def test_a_graph_owns_the_result_that_it_allocates(call, backend, device):
    inputs = call_inputs(call, device) | {"out": None}
    earlier = [tilewright.gemm(**inputs, backend=backend) for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = tilewright.gemm(**inputs, backend=backend)
    captured.zero_()
    graph.replay()
    assert len({tensor.data_ptr() for tensor in (*earlier, captured)}) == 4
    harness.assert_same_bits([*earlier[1:], captured], earlier[:1] * 3)


@pytest.mark.gpu
def test_a_result_lies_on_its_operands_gpu_whichever_is_current(device, monkeypatch):
    monkeypatch.setattr(allocation, "_empty_on_current_gpu", mock.Mock(side_effect=AssertionError))
    like = torch.empty(3, 5, dtype=FP16, device=device).T
    with (
        mock.patch.object(torch.cuda, "device_count", return_value=like.get_device() + 2),
        mock.patch.object(torch._C, "_cuda_getDevice", return_value=like.get_device() + 1),
    ):
        allocate = allocation.allocator_like(like)
    new = allocate()
    assert (new.device, new.dtype, new.shape, new.stride()) == (like.device, FP16, (5, 3), (1, 5))


@pytest.mark.gpu
@each_call
@kernels_only
def test_no_sync_and_the_current_stream(call, backend, device):
    harness.assert_never_syncs(make_step(backend), call_inputs(call, device))
    harness.assert_follows_stream(make_step(backend), call_inputs(call, device))
    harness.assert_runs_in_a_new_thread(make_step(backend), call_inputs(call, device))


@pytest.mark.gpu
@each_call
@kernels_only
def test_two_streams_at_once_share_no_scratch(call, backend, device):
    sets = [call_inputs(call, device, seed) | {"out": None} for seed in range(2)]
    expected = [result(inputs, backend) for inputs in sets]
    streams, got = [torch.cuda.Stream() for _ in sets], []
    torch.cuda.synchronize()
    for _ in range(20):
        for stream, inputs in zip(streams, sets, strict=True):
            with torch.cuda.stream(stream):
                got.append(tilewright.gemm(**inputs, backend=backend))
    torch.cuda.synchronize()
    harness.assert_same_bits(got, expected * 20)


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize("rows", [16, 600])
def test_each_call_of_a_chain_waits_for_the_last(rows, backend, device):
    """A result feeds the next call as a, as b and as c, with no sync between them."""
    inputs = make_inputs(Case(rows, 1024, 1024), device)

    def chain(wait):
        x, weight = inputs["a"], inputs["b"]
        for _ in range(8):
            y = tilewright.gemm(x, weight, x, alpha=1 / 64, beta=0.5, backend=backend)
            wait()
            weight = tilewright.gemm(inputs["b"].T, weight, alpha=1 / 48, backend=backend).T
            wait()
            x = y
        return x

    harness.assert_same_bits(chain(lambda: None), chain(torch.cuda.synchronize))


@pytest.mark.gpu
@kernels_only
@pytest.mark.parametrize(
    ("case", "parts"), [(Case(16, 1024, 4096), MAX_PARTS), (Case(4096, 4096, 512), 0)], ids=str
)
def test_scratch_is_only_the_partial_sums(case, parts, backend, device):
    scratch = harness.scratch_bytes(make_step(backend), make_inputs(fused(case), device))
    assert scratch <= parts * case.m * case.n * 4


@pytest.mark.gpu
@kernels_only
def test_no_product_of_torchs_runs(backend, device):
    inputs = [call_inputs(call, device) for call in ("decode", "prefill", "unaligned")]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for one in inputs:
            tilewright.gemm(**one | {"out": None}, backend=backend).neg()
    names = {event.name for event in profile.events()}
    assert "aten::neg" in names  # so the profiler does see torch's ops
    assert not [name for name in names if name.startswith("aten::") and "mm" in name]


@pytest.mark.gpu
@kernels_only
def test_nothing_compiles_after_warmup(backend, device):
    inputs = make_inputs(fused(Case(300, 1024, 2048)), device)

    def step(tokens):
        tilewright.gemm(**some_rows(inputs, slice(tokens)), backend=backend)

    tilewright.warmup(step, 300)
    with harness.count_compilations() as compiled:
        for tokens in range(1, 301):
            step(tokens)
    assert not compiled


@pytest.mark.parametrize(
    "case", [TINY, Case(3, 16, 32, batch=2), fused(Case(3, 16, 32, INT8))], ids=str
)
def test_opcheck(case, backend, device):
    harness.assert_opcheck(make_step(backend), make_inputs(case, device))


def test_opcheck_with_a_config(backend, device):
    inputs = make_inputs(TINY, device) | {"config": GemmConfig(split_k=2)}
    harness.assert_opcheck(make_step(backend), inputs)


def _make_layer(backend):
    """A step that allocates a result, accumulates in place, and writes through a view."""
    config = GemmConfig(split_k=2)

    def layer(**inputs):
        a, b, c = inputs["a"], inputs["b"], inputs["c"]
        fresh = tilewright.gemm(**inputs | {"out": None}, backend=backend)
        tilewright.gemm(a, b, c, beta=1, out=c, config=config, backend=backend)
        inputs["out"].zero_()
        tilewright.gemm(a, b[:, :8], out=inputs["out"][:, 8:], backend=backend)
        return fresh

    return layer


@pytest.mark.parametrize("dynamic", [None, True])
def test_torch_compile_at_several_sizes_and_alphas(dynamic, backend, device):
    batches = [
        make_inputs(fused(Case(m, 16, 32)), device) | {"alpha": alpha}
        for m, alpha in ((3, 0.5), (5, 0.25), (9, -2.0))
    ]
    harness.assert_compiles_whole(_make_layer(backend), *batches, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [INT8, E4M3], ids=str)
def test_torch_compile_with_8_bit_operands(dtype, backend, device):
    def step(**inputs):
        return tilewright.gemm(**inputs, backend=backend)

    inputs = make_inputs(fused(Case(3, 16, 32, dtype, batch=2)), device) | {"out": None}
    harness.assert_compiles_whole(step, inputs)


@pytest.mark.usefixtures("plain_inductor")
def test_torch_compile_with_inductor(backend, device):
    inputs = make_inputs(TINY, device)
    harness.assert_compiles_whole(_make_layer(backend), inputs, compiler="inductor")
