"""vLLM's real RMS norms and gated activations in batch-invariant mode, against fp64."""

from functools import partial

import pytest
import torch

from tests.integrations.vllm.wheel.support import DTYPE, load_model

# isort: split
from vllm import envs
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm

from kernels.gemm.experts_reference import gated_activation
from kernels.qknorm_rope.reference import rms_norm
from kernels.workload import relative_error
from tests.integrations.support import counts

pytest_plugins = ["tests.integrations.support", "tests.integrations.vllm.wheel.support"]
pytestmark = pytest.mark.usefixtures("interpreter_only_if_forced", "with_no_compiler")

WIDTH, EPS, TOLERANCE = 48, 0.25, 5e-4
GATES = {"silu": SiluAndMul, "gelu": GeluAndMul, "gelu_tanh": partial(GeluAndMul, "tanh")}
SHAPES = pytest.mark.parametrize("tokens", [[7], [2, 3], [0]], ids=str)


@pytest.fixture
def with_no_compiler(engine, load_plugins, monkeypatch):
    monkeypatch.setattr(engine.compilation_config, "custom_ops", ["all"])
    monkeypatch.setattr(GeluAndMul, "forward_cpu", GeluAndMul.forward_native)
    load_plugins(TILEWRIGHT_VLLM="1", VLLM_BATCH_INVARIANT="1")


class Wrapped(RMSNorm):
    def forward(self, x, residual=None):
        return super().forward(x, residual)


def norm(kind=RMSNorm, **options):
    layer = kind(WIDTH, EPS, **{"dtype": DTYPE} | options)
    layer.weight.normal_()
    return layer


def normal(*tokens):
    return torch.randn(*tokens, WIDTH).to(DTYPE)


def assert_right(layer, run, tokens):
    x, residual = normal(*tokens), normal(*tokens)
    total = (x.double() + residual).to(DTYPE)
    assert relative_error(run(x), rms_norm(x, layer.weight, EPS, 0)) < TOLERANCE
    y, residual = run(x, residual)
    assert residual.equal(total)
    assert relative_error(y, rms_norm(total, layer.weight, EPS, 0)) < TOLERANCE


@SHAPES
@pytest.mark.parametrize("kind", [RMSNorm, Wrapped])
def test_a_norm(kind, tokens, calls, log):
    load_model(layer := norm(kind))
    assert "runs the RMS norm in 1 layer." in log("INFO")[-1] and not log("WARNING")
    calls.clear()
    layer.weight.normal_()  # as a reload would
    assert_right(layer, layer, tokens)
    assert counts(calls) == {"rms_norm": 2}


@SHAPES
@pytest.mark.parametrize("gate", GATES)
def test_an_activation(gate, tokens, calls, log):
    load_model(layer := GATES[gate]())
    assert "runs the gated activation in 1 layer." in log("INFO")[-1] and not log("WARNING")
    calls.clear()
    y = layer(x := normal(*tokens))
    assert y.shape == (*tokens, WIDTH // 2)
    assert relative_error(y.flatten(0, -2), gated_activation(x.flatten(0, -2), gate)) < TOLERANCE
    assert [call.activation for _, call in calls] == [gate]


def test_a_norm_that_was_enabled_under_the_compiler(calls):
    load_model(layer := norm())
    options = {"enable_auto_functionalized_v2": False}
    calls.clear()
    assert_right(layer, torch.compile(layer, fullgraph=True, dynamic=True, options=options), [9])
    assert counts(calls) == {"rms_norm": 2}


def test_fp32_rows_go_to_vllm(calls):
    load_model(*(layers := [norm(), SiluAndMul()]))
    calls.clear()
    assert all(layer(normal(3).float()).dtype == torch.float32 for layer in layers)
    assert not calls


@pytest.mark.parametrize(("mode", "custom_ops"), [("0", "all"), ("1", "none")])
def test_they_need_the_mode_and_no_inductor(mode, custom_ops, engine, log, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", mode)
    monkeypatch.setattr(engine.compilation_config, "custom_ops", [custom_ops])
    load_model(norm(), SiluAndMul(compile_native=False))
    assert "runs nothing in this model" in log("INFO")[-1]


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"has_weight": False}, "it has no weight"),
        ({"dtype": torch.float32}, "its weight is torch.float32"),
        ({"var_hidden_size": 8}, "its variance is of part of a row"),
    ],
)
def test_what_stays_with_vllm(options, why, calls, log):
    load_model(layer := norm(**options))
    assert f"Left to vLLM: the RMS norm in 1 layer ({why})" in log("INFO")[-1]
    layer(normal(3))
    assert not calls


@pytest.mark.parametrize(
    ("kind", "edit", "why"),
    [
        (RMSNorm, (r"rms_norm\(x,", "rms_norm(-x,"), "the RMS norm to vLLM: its result"),
        (RMSNorm, (r"\(x, residual,", "(2 * x, 2 * residual,"), "to vLLM: its residual differs"),
        (SiluAndMul, ("F.silu", "F.relu"), "the gated activation to vLLM: its result"),
    ],
)
def test_a_release_that_differs_is_left_alone(kind, edit, why, calls, log, rewrite):
    rewrite(kind, "forward_native", edit)
    layer = kind(WIDTH, dtype=DTYPE) if kind is RMSNorm else kind()
    load_model(layer)
    (warning,) = log("WARNING")
    calls.clear()
    layer(normal(3))
    assert why in warning and not calls


def test_they_key_the_compile_cache():
    key = envs.environment_variables["TILEWRIGHT_VLLM"]
    before = key()
    load_model(norm())
    assert key() != before
