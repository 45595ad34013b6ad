"""GEMM keeps the rules of every op."""

# ruff: noqa: RUF012
import pytest
import torch

from kernels.gemm.cases import E4M3, FP16, INT8, Case, fused, make_inputs, some_rows
from tests import harness
from tests.gemm import support
from tests.harness.contract import LONG, Contract, also_on
from tilewright import GemmConfig

MATRICES = ("a", "b", "c", "out")


def call(*fields, batch=None, **arguments):
    """A case with the whole epilogue, and arguments that replace its own."""
    return fused(Case(*fields, batch=batch)), arguments


class TestGemm(Contract):
    op = "gemm"
    written, column_major = ("out",), ("b",)
    sample, long_sample = call(16, 40, 72), call(LONG, 1024, 2048)
    on_gpu = {
        "decode": call(16, 1024, 4096),
        "prefill": call(600, 1024, 1024),
        "fp8_decode": (Case(32, 512, 8192, E4M3), {}),
        "unaligned": call(21, 131, 1027),
        "serial": call(200, 256, 4096, config=GemmConfig(split_k=5)),
        "parallel": call(200, 256, 4096, config=GemmConfig(split_k=5, split_k_mode="parallel")),
        "stream_k": call(200, 256, 4096, config=GemmConfig(split_k_mode="stream_k")),
    }
    as_views = {
        "odd": call(3, 5, 7),
        "24_rows": call(24, 40, 72),
        "int8": call(5, 48, 80, INT8, batch=2),
        "fp8": call(9, 16, 1040, E4M3),
    } | ({"large": call(200, 264, 328)} if harness.ON_GPU else {})
    opchecked = {
        "bare_batch": (Case(3, 16, 32, batch=2), {}),
        "int8": call(3, 16, 32, INT8),
        "config": call(3, 16, 32, config=GemmConfig(split_k=2)),
    }
    compiled = {
        "int8": call(3, 16, 32, INT8, batch=2, out=None),
        "fp8": call(3, 16, 32, E4M3, batch=2, out=None),
    }
    lone_views = (*MATRICES, "scale_a", "scale_b", "bias")
    lone_layouts = ("offset", "odd_rows", "transposed")
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, axis) for name in MATRICES for axis in range(3)]
    far_axes += [("scale_a", 0), ("scale_b", 1), ("bias", 0)]
    some_tokens = staticmethod(some_rows)

    def make_inputs(self, case, device, seed=0):
        return make_inputs(case[0], device, seed) | case[1]

    def far_inputs(self, name, device):
        return self.make_inputs(call(16, 16, 136, batch=2), device)

    def check(self, backend, inputs):
        support.assert_right(inputs, backend)

    @pytest.mark.sanitizer
    @pytest.mark.parametrize("size", ["m", "n", "k", "batch"])
    @pytest.mark.parametrize("dtype", [FP16, INT8], ids=str)
    def test_any_size_may_be_zero(self, size, dtype, backend, device):
        """With no K, the result is the epilogue of zeros."""
        case = Case(**{"m": 16, "n": 48, size: 0}, a=dtype)
        self.check_among_guards(backend, make_inputs(fused(case), device))
        support.assert_case(case, backend, device, out=None)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_a_graph_owns_the_result_that_it_allocates(self, step, inputs):
        inputs["out"] = None
        earlier, graph = [step(**inputs) for _ in range(3)], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = step(**inputs)
        captured.zero_()
        graph.replay()
        assert len({tensor.data_ptr() for tensor in (*earlier, captured)}) == 4
        harness.assert_same_bits([*earlier[1:], captured], earlier[:1] * 3)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_two_streams_at_once_share_no_scratch(self, step, case, device):
        sets = [self.make_inputs(case, device, seed) | {"out": None} for seed in range(2)]
        expected = [step(**inputs) for inputs in sets]
        streams, got = [torch.cuda.Stream() for _ in sets], []
        torch.cuda.synchronize()
        for _ in range(20):
            for stream, inputs in zip(streams, sets, strict=True):
                with torch.cuda.stream(stream):
                    got.append(step(**inputs))
        torch.cuda.synchronize()
        harness.assert_same_bits(got, expected * 20)
