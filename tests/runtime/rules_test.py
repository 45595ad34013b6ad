"""The rules that the runtime holds every op to, on the sample call of each."""

import math
from unittest import mock

import pytest
import torch
from torch.utils import _pytree as pytree

import tilewright
from tests import harness
from tests.harness.overlap import written_fields
from tests.integrations.support import record_calls
from tilewright._cli import samples
from tilewright._runtime.backend import do_nothing

pytest_plugins = ["tests.integrations.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "plain_inductor")

# The samples are too large for Triton's interpreter.
on_fast_backends = pytest.mark.backends("torch", "cuda", *["triton"] * harness.ON_GPU)


@pytest.fixture(
    params=list(samples.makers()),
    ids=lambda make: make.__module__.rpartition(".")[2] + make.__name__,
)
def sample(request, device):
    return request.param(device, small=True)


@pytest.fixture
def call(sample, monkeypatch):
    """The sample's arguments as the op gets them. The op knows their signature by now."""
    with monkeypatch.context() as patches:
        calls = record_calls(patches, only=sample.op.name)
        sample.call()
    return calls[-1][1]


@on_fast_backends
def test_a_backward_pass_notices_every_write(sample, backend):
    if backend not in sample.op.backends:
        pytest.skip(f"{sample.op.name} has no {backend} back end")
    sample.call(backend=backend)
    factor = torch.ones((), device=sample.outputs[0].device, requires_grad=True)
    outputs = [x.view(torch.uint8) if x.itemsize == 1 else x for x in sample.outputs]  # no fp8 sums
    losses = [(output * factor).sum() for output in outputs]
    sample.call(backend=backend)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("registered", [False, True])
def test_versions_move_whatever_the_back_end_does(registered, sample, call, monkeypatch):
    monkeypatch.setattr(sample.op, "_launches", {})
    monkeypatch.setattr(sample.op, "_prepare_on", mock.Mock(return_value=do_nothing))
    call = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    for _ in range(2):
        before = {name: x._version for name, x in call._asdict().items() if torch.is_tensor(x)}
        if registered:
            getattr(torch.ops.tilewright, sample.op.name)(*call[: sample.op.arity])
        else:
            sample.op(call, None)
        moved = [name for name, old in before.items() if getattr(call, name)._version != old]
        assert moved == written_fields(sample.op, call)


@pytest.mark.parametrize(("inside", "forced"), [(True, None), (False, "torch")])
def test_inference_tensors_are_written_in_and_out_of_inference_mode(inside, forced, sample, call):
    """They have no version to move."""
    with torch.inference_mode():
        copies = pytree.tree_map_only(torch.Tensor, torch.clone, call)
    with torch.inference_mode(inside):
        sample.op(copies, forced)
    sample.op(call, forced)
    harness.assert_same_bits(copies, call)


def test_a_lazy_negation_counts(device):
    z, eye = torch.randn(16, 16, dtype=torch.complex64, device=device), torch.eye(16, device=device)
    tilewright.gemm(z.imag, eye, backend="triton" if harness.ON_GPU else None)
    for part in (z.imag, z.conj().imag):
        assert tilewright.gemm(part, eye).equal(part)
    with pytest.raises(ValueError, match="one is negated lazily"):
        tilewright.gemm(z.conj().imag, eye, backend="triton")


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf, 1e39])
def test_every_float_must_be_finite(value, sample, call):
    for name in (name for name, old in call._asdict().items() if type(old) is float):
        with pytest.raises(ValueError, match=f"^{sample.op.name}: {name} must be finite in fp32"):
            sample.op(call._replace(**{name: value}), None)


@pytest.mark.parametrize(
    ("value", "minimum"), [(-1, "0"), (-1e-6, "0"), (-1e-50, "0"), (0.0, r"1\.18e-38")]
)
def test_no_kernel_gets_an_eps_that_is_not_positive(value, minimum, sample, call):
    for name in {"eps"}.intersection(call._fields):
        with pytest.raises(ValueError, match=f"^{sample.op.name}: eps must be at least {minimum},"):
            sample.op(call._replace(**{name: value}), None)


def test_under_inductor(sample):
    def step():
        sample.call()
        return [output.float() * 2 for output in sample.outputs]

    torch.compiler.reset()
    doubled = torch.compile(step, fullgraph=True, backend="inductor")()
    assert sample.error() <= sample.tolerance
    harness.assert_same_bits(doubled, [output.float() * 2 for output in sample.outputs])


def a_residual_under_lora(h, w):
    y, plan = h.clone(), tilewright.LoraPlan(1, len(h), h.device)
    plan.update(torch.zeros(len(h), dtype=torch.int32, device=h.device))
    tilewright.lora_apply(h, [w[None]], [w[None]], y, plan)
    return y


def a_residual_under_gemm(h, w):
    out = h.clone()
    return tilewright.gemm(h, w, out, beta=1.0, out=out)


def a_product_into_its_input(h, w):
    return tilewright.gemm(h.clone(), w, out=h)


def queries_that_equal_the_keys(h, w):
    q, k = h[:, None].clone(), h[:, None].clone()
    positions = torch.arange(len(h), device=h.device)
    tilewright.qknorm_rope(q, k, w[0], w[1], w, positions, is_neox=True)
    return q, k


@pytest.mark.parametrize(
    "use",
    [
        a_residual_under_lora,
        a_residual_under_gemm,
        a_product_into_its_input,
        queries_that_equal_the_keys,
    ],
)
def test_a_copy_that_inductor_drops_makes_no_overlap(use, device):
    def step(x, w):
        return use(x @ w, w)

    x, w = torch.randint(-2, 3, (2, 16, 16), device=device).bfloat16()
    harness.assert_compiles_whole(step, {"x": x, "w": w}, compiler="inductor")


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_compiled_call_is_right_or_refused(compiler, device):
    def over_its_input(a, b):
        return tilewright.gemm(a, b, out=a[:])

    def over_itself(a, b):
        return tilewright.gemm(a, b, out=torch.empty_like(a)[:1].expand_as(a))

    def not_a_number(a, b):
        return tilewright.gemm(a, b, alpha=math.nan)

    a, b = torch.randint(-4, 5, (2, 16, 16), device=device).float()
    for step in (over_its_input, over_itself, not_a_number):
        torch.compiler.reset()
        try:
            got = torch.compile(step, fullgraph=True, backend=compiler)(a.clone(), b)
        except (ValueError, RuntimeError) as error:
            refusal = str(error)
            assert "gemm: out must be" in refusal or "gemm: alpha must be" in refusal
        else:
            assert got.equal(a @ b)
