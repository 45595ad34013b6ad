"""The grouped GEMM keeps the rules of every op."""

# ruff: noqa: RUF012
from dataclasses import replace

import pytest
import torch

from kernels.gemm.cases import E4M3, FP16
from kernels.gemm.grouped_cases import Case, make_inputs, uneven_loads
from tests import harness
from tests.gemm.grouped_oracle_test import assert_right
from tests.harness.contract import LONG, Contract, also_on

FP8 = Case([2, 0, 6], 264, 384, E4M3, routed=True)


class TestGroupedGemm(Contract):
    op, written, indices = "grouped_gemm", ("out",), ("offsets",)
    column_major, aligned_on_cuda = ("b",), ("a", "b", "out")
    sample, long_sample = Case([2, 0, 6], 24, 64, routed=True), Case([LONG // 4] * 4, 256, 256)
    on_gpu = {
        "decode": Case(uneven_loads(16, 64, 8), 512, 1024, FP16),
        "prefill": Case(uneven_loads(1024, 16, 4), 1024, 512, E4M3, routed=True),
    }
    as_views = opchecked = {"fp8": FP8}
    compiled = {"plain": Case([1, 3], 16, 64)}
    lone_views = ("a", "b", "out")
    far_axes = [(name, 0) for name in ("a", "offsets", "out", "gather", "scatter", "weights")]
    far_axes += [("b", 0), ("scale_a", 0), ("scale_a", 1), ("scale_b", 0), ("scale_b", 1)]

    def make_inputs(self, case, device, seed=0):
        """Another seed also deals the rows otherwise."""
        loads = [*case.loads[seed:], *case.loads[:seed]]
        return make_inputs(replace(case, loads=loads), device, seed)

    def some_tokens(self, inputs, tokens):
        names = ("gather", "scatter") if "gather" in inputs else ("a", "out")
        offsets = inputs["offsets"].clamp_max(tokens.stop)
        return inputs | {name: inputs[name][tokens] for name in names} | {"offsets": offsets}

    def far_inputs(self, name, device):
        return make_inputs(FP8, device)

    def check(self, backend, inputs):
        if inputs["b"].stride(0) > 2**20:  # `far_apart` makes rows contiguous, and we want columns
            inputs = inputs | {"b": harness.far_apart(inputs["b"].mT).mT}
        assert_right(inputs, backend)

    @pytest.mark.sanitizer
    @pytest.mark.parametrize(
        "change", [{"loads": []}, {"loads": [0, 0]}, {"n": 0}, {"k": 0}], ids=str
    )
    @pytest.mark.parametrize("spare", [0, 3])
    def test_any_size_may_be_zero(self, change, spare, backend, device):
        """With no K, a live row is zeros. `cuda` leaves that to the next back end."""
        backend = None if backend == "cuda" and "k" in change else backend
        self.check_among_guards(backend, make_inputs(replace(FP8, spare=spare, **change), device))

    @pytest.mark.parametrize(
        ("name", "spoil", "error", "message"),
        [
            ("a", lambda x: x.float(), TypeError, "a must be torch.float16 or"),
            ("a", lambda x: x[0], ValueError, r"a must be of shape \[rows, K\]"),
            ("b", lambda x: x.bfloat16(), TypeError, "b must be torch.float8_e4m3fn"),
            ("b", lambda x: x.mT, ValueError, r"b must be of shape \[groups, 384, N\]"),
            ("b", lambda x: x[0], ValueError, r"b must be of shape \[groups, 384, N\]"),
            ("offsets", lambda x: x[1:], ValueError, r"offsets must be of shape \[4\]"),
            ("scatter", lambda x: x[1:], ValueError, r"scatter must be of shape \[8\]"),
            ("weights", lambda x: x.half(), TypeError, "weights must be torch.float32"),
            ("scale_a", lambda x: None, TypeError, "scale_a must be a tensor"),
            ("scale_a", lambda x: x[:, :1], ValueError, r"scale_a must be of shape \[4, 3\]"),
            ("scale_b", lambda x: x[..., :2], ValueError, r"scale_b must be of shape \[3, 3, 3\]"),
        ],
    )
    def test_bad_shapes_and_dtypes(self, name, spoil, error, message, backend, device):
        inputs = make_inputs(FP8, device)
        step = self.make_step(backend, inputs)
        for out in inputs["out"], None:
            spoilt = inputs | {name: spoil(inputs[name]), "out": out}
            harness.assert_refused(step, spoilt, error, f"^grouped_gemm: {message}")

    def test_scales_go_with_whole_blocks_of_fp8(self, step, inputs, device):
        scaled = inputs | {"scale_a": torch.ones(4, 1, device=device)}
        harness.assert_refused(step, scaled, ValueError, "scale_a must be None with 16-bit")
        ragged = make_inputs(replace(FP8, k=192), device)
        harness.assert_refused(step, ragged, ValueError, "K must be a multiple of 128")

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_scratch_is_at_most_a_counter_and_the_gathered_rows(self, step, inputs):
        copied = (inputs[name] for name in ("a", "scale_a") if inputs.get(name) is not None)
        row_bytes = sum(tensor[0].nbytes for tensor in copied) + 8
        gathered = len(inputs.get("gather", ())) * row_bytes
        assert harness.scratch_bytes(step, inputs) <= 2048 + gathered
