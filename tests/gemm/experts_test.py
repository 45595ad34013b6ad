"""`moe_experts` is near the oracle, and has the bits of the ops that it is made of."""

# ruff: noqa: RUF012
from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.gemm import experts_reference as reference
from kernels.gemm.cases import FP16
from kernels.gemm.experts_cases import Case, make_inputs
from tests import harness
from tests.gemm.support import on_gpu
from tests.harness.contract import LONG, Contract, also_on

FP8 = Case(3, 2, hidden=128, fp8=True, ranks=2)
BY_TOKEN = ("x", "topk_ids", "topk_weights", "out")
CASES = [
    Case(5, hidden=72, inner=40, dtype=FP16, activation="gelu"),
    Case(5, fp8=True, ranks=2, activation="gelu_tanh"),
    Case(70, 2, fp8=True, dtype=FP16),
    *(
        pytest.param(case, marks=[pytest.mark.gpu, pytest.mark.sanitizer])
        for case in (
            Case(1, 128, 8, 1024, 256, fp8=True),
            Case(40, 64, 10, 1024, 128),
            Case(25, 8, 10, 384, fp8=True, ranks=3),
            Case(33, 16, 8, fp8=True),
            Case(103, 8, 10, 512, ranks=3),
        )
    ),
    on_gpu(Case(3000, 16, 8, 1024, 512, ranks=2)),
    on_gpu(Case(3000, 16, 8, 1024, 512, fp8=True, ranks=2)),
]


def assert_right(inputs, backend):
    """In fp8, a sum that rounds the other way can move a code by a step, of up to an eighth."""
    __tracebackhide__ = True
    got = tilewright.moe_experts(**inputs, backend=backend)
    expected = reference.moe_experts(inputs, got.dtype)
    of_token, of_all = (2**-3, 2e-2) if "scale_down" in inputs else [torch.finfo(got.dtype).eps] * 2
    errors = (got - expected).norm(dim=1)
    harness.assert_within(errors, torch.zeros_like(errors), of_token * expected.norm(dim=1))
    assert errors.norm() <= of_all * expected.norm()


def from_parts(inputs, backend):
    def run(op, *args, **options):
        return getattr(tilewright, op)(*args, **options, backend=backend)

    def project(x, name, **options):
        if scales := [inputs[key].mT for key in inputs.keys() & {f"scale_{name}"}]:
            options["out"] = x.new_empty(len(gather), inputs[name].shape[1])
            (x, options["scale_a"]), options["scale_b"] = run("quantize_fp8", x), scales[0]
        return run("grouped_gemm", x, inputs[name].mT, offsets, **options)

    routing = inputs["topk_ids"], len(inputs["down"])
    offsets, gather, places = run("sort_by_expert", *routing, expert_map=inputs.get("expert_map"))
    both = project(inputs["x"], "gate_up", gather=gather)
    parts = project(run("gated_activation", both, inputs["activation"]), "down")
    return run("combine_experts", parts, places, inputs["topk_weights"])


class TestMoeExperts(Contract):
    op, written, indices = "moe_experts", ("out",), ("topk_ids",)
    aligned_on_cuda = ("x", "gate_up", "down", "out")
    sample, long_sample = Case(3, 2, hidden=32, inner=16), Case(LONG, 8, fp8=True)
    on_gpu = {"decode": Case(16, 64, 8, 1024, 256), "prefill": replace(FP8, tokens=3000)}
    as_views = opchecked = {"fp8": FP8}
    marks_of_views = (pytest.mark.sanitizer,)
    far_axes = [(name, 0) for name in ("x", "gate_up", "scale_down")]
    make_inputs = staticmethod(make_inputs)

    def some_tokens(self, inputs, tokens):
        return inputs | {name: inputs[name][tokens] for name in BY_TOKEN}

    def far_inputs(self, name, device):
        return make_inputs(replace(FP8, ranks=1), device)

    def check(self, backend, inputs):
        assert_right(inputs, backend)

    @pytest.mark.parametrize("size", ["tokens", "top_k", "hidden", "inner"])
    def test_any_size_may_be_zero(self, size, backend, device):
        """With no K, `cuda` leaves the call to the next back end."""
        backend = None if backend == "cuda" and size in ("hidden", "inner") else backend
        self.check_among_guards(backend, make_inputs(replace(FP8, **{size: 0}), device))

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_scratch_is_that_of_the_largest_step(self, step, inputs, case):
        row_bytes = 2 * max(case.hidden, case.inner) + 4 * case.inner + 64
        assert harness.scratch_bytes(step, inputs) <= case.tokens * case.top_k * row_bytes + 8192

    @pytest.mark.parametrize(
        ("name", "spoil", "error", "message"),
        [
            ("x", lambda x: x.float(), TypeError, "x must be torch.float16 or"),
            ("down", lambda x: x.half(), TypeError, "down must be torch.bfloat16 or"),
            ("gate_up", lambda x: x.mT, ValueError, r"gate_up must be of shape \[2, 256, 128\]"),
            ("topk_ids", lambda x: x[1:], ValueError, r"topk_ids must be of shape \[3, top_k\]"),
            ("topk_weights", lambda x: x.half(), TypeError, "topk_weights must be torch.float32"),
            ("scale_down", lambda x: None, TypeError, "scale_down must be a tensor"),
            ("scale_gate_up", lambda x: x.mT, ValueError, r"scale_gate_up must be of shape \[2, 2"),
            ("scale_x", lambda x: torch.ones(3, 1), ValueError, "scale_x must be None with a 16"),
            ("activation", lambda x: "relu", ValueError, "activation must be one of"),
        ],
    )
    def test_bad_shapes_and_dtypes(self, name, spoil, error, message, device):
        inputs = make_inputs(FP8, device)
        inputs[name] = spoil(inputs.get(name))
        harness.assert_refused(tilewright.moe_experts, inputs, error, f"^moe_experts: {message}")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_is_near_the_oracle_and_equals_its_parts(case, backend, device):
    inputs = make_inputs(case, device)
    inputs["topk_ids"][1:2], inputs["topk_ids"][0, 0] = -1, 10**6
    inputs["x"][1:2] = torch.nan  # a token that is all padding gets zeros
    assert_right(inputs, backend)
    harness.assert_same_bits(inputs["out"], from_parts(inputs, backend))


@harness.kernels_only
@pytest.mark.parametrize("case", CASES[2:], ids=str)
def test_a_token_has_the_same_bits_in_any_batch(case, backend, device):
    inputs = make_inputs(case, device)
    whole = tilewright.moe_experts(**inputs, backend=backend).clone()
    for tokens in slice(-1, None), slice(0, None, 7):
        some = {name: inputs[name][tokens].clone() for name in BY_TOKEN}
        harness.assert_same_bits(
            tilewright.moe_experts(**inputs | some, backend=backend), whole[tokens]
        )


@harness.kernels_only
def test_a_broadcast_row_gives_the_bits_of_its_copies(backend, device):
    inputs = make_inputs(CASES[2], device)
    row = inputs["x"][:1].expand_as(inputs["x"])
    results = [
        tilewright.moe_experts(**inputs | {"x": x}, backend=backend).clone()
        for x in (row, row.contiguous())
    ]
    harness.assert_same_bits(*results)


def test_tokens_may_come_quantised(backend, device):
    inputs = make_inputs(FP8, device) | {"power_of_two": True, "topk_weights": None, "out": None}
    codes, scales = tilewright.quantize_fp8(inputs["x"], power_of_two=True, backend=backend)
    quantised = inputs | {"x": codes, "scale_x": scales}
    assert_right(quantised, backend)
    results = [tilewright.moe_experts(**given, backend=backend) for given in (quantised, inputs)]
    harness.assert_same_bits(*results)


@harness.gpu_kernels
@pytest.mark.parametrize("tokens", [2, 600])
def test_a_chain_of_layers_waits_for_each_launch(tokens, backend, device):
    inputs = make_inputs(Case(tokens, 16, 4, 1024, 256, fp8=True), device) | {"out": None}
    inputs["topk_weights"] /= 2

    def chain(layer):
        x = inputs["x"]
        for _ in range(3):
            x = layer(inputs | {"x": x})
        return x

    got = chain(lambda own: tilewright.moe_experts(**own, backend=backend))
    harness.assert_same_bits(got, chain(lambda own: from_parts(own, backend)))
