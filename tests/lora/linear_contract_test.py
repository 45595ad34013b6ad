"""`lora_linear` keeps the rules of every op."""

# ruff: noqa: RUF012
import pytest
import torch

from kernels.lora.cases import Case
from tests import harness
from tests.harness.contract import LONG, Contract, also_on
from tests.lora import linear_support as linear
from tests.lora import support as lora

# The argument, how it is spoilt, and the error with what its message says after the op.
FAULTS = [
    ("x", lambda x: x[None], ValueError, r"x must be of shape .* got \[1, 7, 64\]"),
    ("x", lambda x: x[:3], ValueError, "x must be 7 rows long, .* got 3"),
    ("x", lambda x: x.double(), TypeError, "x must be .* got torch.float64"),
    ("weight", lambda w: w[:56], ValueError, "weight must be 64 rows long, .* got 56"),
    ("weight", lambda w: w.repeat(2, 1), ValueError, "weight must be 64 rows long, .* got 128"),
    ("weight", lambda w: w[:, :56], ValueError, r"weight must be .*64.* got \[64, 56\]"),
    ("weight", lambda w: w[None], ValueError, r"weight must be of shape .* got \[1, 64, 64\]"),
    ("weight", lambda w: w.half(), TypeError, "weight must be torch.bfloat16, got torch.float16"),
    ("a", lambda a: a[0], TypeError, "a must be a list or tuple .* got Tensor"),
    ("a", lambda a: [], ValueError, "a must be at least one tensor"),
    ("a", lambda a: [a[0], a[1][:2]], ValueError, r"a\[1\] must .* got \[2, 16, 64\]"),
    ("b", lambda b: None, TypeError, "b must be a list or tuple .* got NoneType"),
    ("b", lambda b: [torch.cat(b, 1)], ValueError, "b must be 2 tensors, like a, got 1"),
    ("b", lambda b: [b[0], b[1][..., :8]], ValueError, r"b\[1\] must .* got \[3, 40, 8\]"),
    ("b", lambda b: [b[0], b[1].half()], TypeError, r"b\[1\] must .* got torch.float16"),
    ("scale", lambda scale: "2", TypeError, "scale must be a float, got '2'"),
    ("scale", lambda scale: scale[:2], ValueError, r"scale must be of shape \[3\]"),
    ("bias", lambda bias: bias[:63], ValueError, r"bias must be of shape \[64\], got \[63\]"),
    ("bias", lambda bias: bias.int(), TypeError, "bias must be .* got torch.int32"),
    ("ranks", lambda ranks: ranks.long(), TypeError, "ranks must be torch.int32, got"),
    ("ranks", lambda ranks: ranks.T, ValueError, r"ranks must be of shape \[2, 3\]"),
    ("out", lambda out: out[:6], ValueError, "out must be .*7.* got .*6"),
    ("out", lambda out: out[:, :56], ValueError, "out must be .*64.* got .*56"),
    ("out", lambda out: out.repeat(1, 2), ValueError, "out must be .*64.* got .*128"),
    ("out", lambda out: out.half(), TypeError, "out must be torch.bfloat16, got torch.float16"),
]


class TestLinear(Contract):
    op = "lora_linear"
    written, indices, ignored = ("out",), ("ids",), ("ids",)
    sample, long_sample = linear.SMALL, Case(LONG, 1, 2, 16, 1024, (256,))
    on_gpu = linear.ON_GPU
    as_views = {name: linear.FUSED[name] for name in ("decode", "prefill") if harness.ON_GPU}
    lone_views = ("x", "weight", "a", "b", "bias", "out")
    lone_layouts = harness.LAYOUTS[2:] if harness.ON_GPU else ("offset",)
    far_axes = [(name, axis) for name in ("x", "weight", "out") for axis in range(2)]
    far_axes += [("a", 0), ("b", 0), ("b", 1), ("bias", 0)]
    some_tokens = staticmethod(linear.some_tokens)
    make_step = staticmethod(linear.make_step)
    check = staticmethod(linear.assert_right)

    def make_inputs(self, case, device, seed=0):
        """Seed 1 has requests, and seed 2 one adapter, with other ranks and scales."""
        inputs = linear.make_inputs(case, device)
        if seed == 1:
            inputs["ids"].copy_(linear.ids_in_runs(case))
        if seed == 2:
            inputs["ids"].fill_(case.adapters - 1)
            inputs["ranks"], inputs["scale"] = inputs["ranks"].flip(1), -inputs["scale"]
        return inputs

    def far_inputs(self, name, device):
        return linear.make_inputs(Case(3, 1, 3, 8, 16, (8,)), device, ids=[2, 2, 2])

    @pytest.mark.sanitizer
    @pytest.mark.parametrize("size", ["sequences", "adapters", "rank", "k", "widths"])
    def test_any_size_may_be_zero(self, size, backend, device):
        """With no adapter or no rank, that is the bare layer, and with no K the bias."""
        case = self.sample._replace(**{size: (0, 0) if size == "widths" else 0})
        inputs = linear.make_inputs(case, device)
        self.check_among_guards(backend, inputs)
        self.check(backend, inputs | {"out": None, "bias": None})

    @harness.gpu_kernels
    def test_more_than_65535_tokens(self, backend, device):
        self.check(backend, linear.make_inputs(Case(70_001, 1, 5, 16, 64, (24, 40)), device))

    def test_it_compiles_whole_with_no_out(self, step, inputs):
        batches = [self.some_tokens(inputs, slice(count)) | {"out": None} for count in (2, 3)]
        harness.assert_compiles_whole(lambda **own: step(**own), *batches)

    @harness.gpu_kernels
    @also_on("on_gpu")
    def test_two_streams_at_once_share_no_scratch(self, backend, case, device):
        sets = [self.make_inputs(case, device, seed) | {"out": None} for seed in range(2)]
        steps = [self.make_step(backend, inputs) for inputs in sets]
        expected = [step(**inputs) for step, inputs in zip(steps, sets, strict=True)]
        streams, got = [torch.cuda.Stream() for _ in sets], []
        torch.cuda.synchronize()
        for _ in range(10):
            for stream, step, inputs in zip(streams, steps, sets, strict=True):
                with torch.cuda.stream(stream):
                    got.append(step(**inputs))
        torch.cuda.synchronize()
        harness.assert_same_bits(got, expected * 10)

    @harness.kernels_only
    @also_on("on_gpu")
    def test_batch_invariance(self, backend, inputs, case, device):
        with harness.batch_invariant():
            self.check(backend, inputs)
            for count in (1, 7, 40, 129, 700) if harness.ON_GPU else (3,):
                rows = torch.randperm(case.tokens, device=device)[:count]
                part = linear.result(backend, self.some_tokens(inputs, rows))
                harness.assert_same_bits(part, inputs["out"][rows])

    @pytest.mark.parametrize(
        ("name", "spoil", "error", "message"),
        FAULTS,
        ids=[f"{fault[0]}_{index}" for index, fault in enumerate(FAULTS)],
    )
    def test_a_bad_argument(self, name, spoil, error, message, step, inputs):
        spoilt = inputs | {name: spoil(inputs[name])}
        harness.assert_refused(step, spoilt, error, f"^lora_linear: {message}")
        if name != "out":
            harness.assert_refused(step, spoilt | {"out": None}, error, f"^lora_linear: {message}")

    def test_a_bad_plan(self, backend, inputs):
        with pytest.raises(TypeError, match="lora_linear: plan must be a LoraPlan, got Tensor"):
            linear.call(backend, inputs["ids"], **inputs)
        with pytest.raises(ValueError, match="lora_linear: x must be 0 rows long"):
            linear.call(backend, lora.make_plan(inputs), **inputs)

    @harness.kernels_only
    def test_fp32_is_refused_with_nothing_written_or_left_to_torch(self, backend, device):
        inputs = linear.make_inputs(self.sample._replace(dtype=torch.float32), device)
        message = f"lora_linear: the {backend} back end cannot serve this call: .*(float32|fp32)"
        harness.assert_refused(self.make_step(backend, inputs), inputs, ValueError, message)
        self.check(None, inputs)
