"""W4A16 keeps the rules of every op."""

# ruff: noqa: RUF012
import pytest
import torch

import tilewright
from kernels.gemm.int4_cases import PACKED, Case
from tests import harness
from tests.gemm import int4_support as support
from tests.harness.contract import LONG, Contract


class TestGemmInt4(Contract):
    op = "gemm_int4"
    written, ignored = ("out",), PACKED
    sample, long_sample = Case(5, 72, 256), Case(LONG, 1024, 2048)
    on_gpu = {
        "decode": Case(16, 1024, 4096),
        "batch": Case(100, 4096, 2048, 64, is_reordered=True),
        "prefill": Case(2000, 4096, 1024),
    }
    as_views = {"reordered": Case(3, 7, 96, 32, is_reordered=True)}
    as_views |= {"prefill": Case(1100, 4104, 256)} if harness.ON_GPU else {}
    opchecked = {"reordered": as_views["reordered"]}
    lone_views, lone_layouts = ("a", "out", "bias"), ("offset", "odd_rows", "transposed")
    far_axes = [("a", 0), ("a", 1), ("out", 0), ("out", 1), ("bias", 0)]
    make_inputs, make_step = staticmethod(support.make_inputs), staticmethod(support.make_step)

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in ("a", "out")}

    def check(self, backend, inputs):
        support.assert_right(inputs, backend)

    @pytest.mark.parametrize("size", ["m", "n", "k"])
    def test_any_size_may_be_zero(self, size, backend, device):
        """With no K, the result is the epilogue of zeros."""
        case = self.sample._replace(**{size: 0})
        self.check_among_guards(backend, self.make_inputs(case, device))

    @harness.kernels_only
    def test_batch_invariance(self, backend, device):
        case = Case(4200, 1024, 2048) if harness.ON_GPU else Case(70, 16, 256)
        counts = (1, 17, 33, 100, 129, 512, 2049) if harness.ON_GPU else (1, 6)
        inputs = self.make_inputs(case, device) | {"out": None, "out_dtype": torch.float32}
        step, spans = self.make_step(backend, inputs), [slice(64, 64 + count) for count in counts]
        with harness.batch_invariant():
            whole = support.assert_right(inputs, backend)
            parts = [step(**inputs | {"a": inputs["a"][span]}) for span in spans]
        harness.assert_same_bits(parts, [whole[span] for span in spans])

    @harness.gpu_kernels
    @pytest.mark.parametrize("rows", [16, 4200])
    @pytest.mark.parametrize("is_reordered", [False, True])
    def test_each_call_of_a_chain_waits_for_the_last(self, rows, is_reordered, backend, device):
        inputs = self.make_inputs(Case(rows, 1024, 1024, is_reordered=is_reordered), device)
        packed = support.pack(inputs)

        def chain(between, x):
            for _ in range(8):
                x = tilewright.gemm(x, packed, backend=backend)
                between()
            return x

        harness.assert_chain_keeps_its_order(chain, {"x": inputs["a"]})

    @pytest.mark.usefixtures("plain_inductor")
    @pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
    def test_a_compiled_layer_allocates_its_result(self, compiler, backend, device):
        packed = support.pack(self.make_inputs(self.sample, device))

        def layer(x):
            return tilewright.gemm(x, packed, backend=backend)

        batches = [{"x": torch.randn(2, m, 256, device=device).bfloat16()} for m in (2, 3)]
        harness.assert_compiles_whole(layer, *batches, compiler=compiler)
