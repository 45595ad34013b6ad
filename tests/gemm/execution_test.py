"""GEMM gives the same bits however it is run, and does no hidden work."""

from unittest import mock

import pytest
import torch

import tilewright
from kernels.gemm.cases import E4M3, FP16, FP32, INT8, Case, fused, make_inputs, some_rows
from tests import harness
from tests.gemm import support
from tests.gemm.support import make_step, on_gpu, result
from tilewright import GemmConfig
from tilewright._runtime import allocation

MAX_PARTS = 16  # of a split that the library chooses


def _span(count):
    """In the interpreter, rows keep their place in a tile: NumPy's product depends on it."""
    start = count // 3 + 1 if harness.ON_GPU else 64
    return slice(start, start + count)


@harness.kernels_only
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


@harness.kernels_only
@pytest.mark.parametrize("mode", ["serial", "parallel"])
def test_batch_invariance_with_a_fixed_split(mode, backend, device):
    case = Case(700, 256, 4096) if harness.ON_GPU else Case(70, 16, 400, out=FP32)
    config = GemmConfig(split_k=3, split_k_mode=mode)
    inputs = make_inputs(fused(case), device) | {"config": config}
    with harness.batch_invariant():
        whole, part = result(inputs, backend), result(some_rows(inputs, _span(3)), backend)
    harness.assert_same_bits(part, whole[_span(3)])


@harness.kernels_only
def test_a_product_has_the_same_bits_alone_and_in_a_batch(backend, device):
    case = Case(16, 512, 4096, batch=40) if harness.ON_GPU else Case(4, 16, 1040, out=FP32, batch=2)
    inputs = make_inputs(case, device)
    with harness.batch_invariant():
        alone = result(inputs | {name: inputs[name][1] for name in ("a", "b", "out")}, backend)
        harness.assert_same_bits(alone, result(inputs, backend)[1])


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


@harness.gpu_kernels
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


@harness.gpu_kernels
@pytest.mark.parametrize(
    ("case", "parts"), [(Case(16, 1024, 4096), MAX_PARTS), (Case(4096, 4096, 512), 0)], ids=str
)
def test_scratch_is_only_the_partial_sums(case, parts, backend, device):
    scratch = harness.scratch_bytes(make_step(backend), make_inputs(fused(case), device))
    assert scratch <= parts * case.m * case.n * 4


@harness.gpu_kernels
def test_no_product_of_torchs_runs(backend, device):
    sizes = [(16, 1024, 4096), (600, 1024, 1024), (21, 131, 1027)]
    inputs = [make_inputs(fused(Case(*size)), device) for size in sizes]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for one in inputs:
            tilewright.gemm(**one | {"out": None}, backend=backend).neg()
    names = {event.name for event in profile.events()}
    assert "aten::neg" in names  # so the profiler does see torch's ops
    assert not [name for name in names if name.startswith("aten::") and "mm" in name]


@pytest.mark.usefixtures("plain_inductor")
@pytest.mark.parametrize(
    ("compiler", "dynamic"), [("aot_eager", None), ("aot_eager", True), ("inductor", None)]
)
def test_a_compiled_layer_at_several_sizes_and_alphas(compiler, dynamic, backend, device):
    """It allocates a result, accumulates in place, and writes through a view."""
    config = GemmConfig(split_k=2)

    def layer(**inputs):
        a, b, c = inputs["a"], inputs["b"], inputs["c"]
        fresh = tilewright.gemm(**inputs | {"out": None}, backend=backend)
        tilewright.gemm(a, b, c, beta=1, out=c, config=config, backend=backend)
        inputs["out"].zero_()
        tilewright.gemm(a, b[:, :8], out=inputs["out"][:, 8:], backend=backend)
        return fresh

    alphas = {3: 0.5} if compiler == "inductor" else {3: 0.5, 5: 0.25, 9: -2.0}
    batches = [make_inputs(fused(Case(m, 16, 32)), device) | {"alpha": alphas[m]} for m in alphas]
    harness.assert_compiles_whole(layer, *batches, compiler=compiler, dynamic=dynamic)
