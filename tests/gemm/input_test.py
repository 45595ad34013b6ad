"""What `gemm` and `GemmConfig` refuse, and how they say so."""

import dataclasses
import pickle

import pytest
import torch

import tilewright
from kernels.gemm.cases import BF16, E4M3, FP16, FP32, FP64, INT8, INT32, Case, fused, make_inputs
from tests import harness
from tests.gemm import support
from tilewright import GemmConfig
from tilewright.ops.gemm.config import decode

FLOATS, INTEGERS = fused(Case(4, 8, 16)), fused(Case(4, 8, 16, INT8))

# An argument, what to make of it, and the refusal.
BAD_FLOATS = [
    ("a", lambda a: a.tolist(), TypeError, "a must be a tensor, got list"),
    ("a", lambda a: a[0], ValueError, r"a must be of shape \[M, K\], got \[16\]"),
    ("a", lambda a: a[None, None], ValueError, r"a must be of shape \[batch, M, K\]"),
    ("a", lambda a: a.int(), TypeError, "a must be torch.float64 or .* got torch.int32"),
    ("a", lambda a: a.clone().requires_grad_(), ValueError, "a must be detached"),
    ("b", lambda b: None, TypeError, "b must be a tensor, got NoneType"),
    ("b", lambda b: b[0, 0], ValueError, r"b must be of shape \[16, N\], got \[\]"),
    ("b", lambda b: b[1:], ValueError, r"b must be of shape \[16, N\], got \[15, 8\]"),
    ("b", lambda b: b.half(), TypeError, "b must be torch.bfloat16 or .* got torch.float16"),
    ("b", lambda b: b.float(), TypeError, "b must be torch.bfloat16 or .* got torch.float32"),
    ("c", lambda c: None, ValueError, "c must be given when beta is -1.3"),
    ("c", lambda c: c[0], ValueError, r"c must be of shape \[4, 8\], got \[8\]"),
    ("c", lambda c: c.float(), TypeError, "c must be torch.bfloat16, got torch.float32"),
    ("alpha", lambda _: "1", TypeError, "alpha must be a float, got '1'"),
    ("alpha", lambda _: True, TypeError, "alpha must be a float, got True"),
    ("beta", lambda _: torch.ones(()), TypeError, "beta must be a float, got tensor"),
    ("scale_a", lambda _: 2.0, TypeError, "scale_a must be a tensor, got float"),
    ("scale_a", lambda s: s[:, 0], ValueError, r"scale_a must be of shape \[4, 1\], got \[4\]"),
    ("scale_b", lambda s: s.T, ValueError, r"scale_b must be of shape \[1, 8\], got \[8, 1\]"),
    ("scale_b", lambda s: s.half(), TypeError, "scale_b must be torch.float32, got torch.float16"),
    ("bias", lambda x: x[None], ValueError, r"bias must be of shape \[8\], got \[1, 8\]"),
    ("bias", lambda x: x.half(), TypeError, "bias must be torch.bfloat16 or torch.float32, got"),
    ("activation", lambda _: "tanh", ValueError, "activation must be None, .* got 'tanh'"),
    ("activation", lambda _: ["relu"], ValueError, r"activation must be .* got \['relu'\]"),
    ("allow_tf32", lambda _: 1, TypeError, "allow_tf32 must be a bool, got 1"),
    ("out_dtype", lambda _: INT32, TypeError, "out_dtype .*must be .* got torch.int32"),
    ("out_dtype", lambda _: "bf16", TypeError, "out_dtype .*must be .* got 'bf16'"),
    ("config", lambda _: {}, TypeError, "config must be a GemmConfig or None, got dict"),
    (
        "config",
        lambda _: GemmConfig(accumulator=FP16),
        ValueError,
        "config.accumulator must be torch.float32 for torch.bfloat16 times .* got torch.float16",
    ),
]
BAD_INTEGERS = [
    ("b", lambda b: b.to(E4M3), TypeError, "b must be .* got torch.float8_e4m3fn"),
    ("alpha", lambda _: 0.5, ValueError, "alpha must be a whole number .* got 0.5"),
    ("alpha", lambda _: 2**31, ValueError, "alpha must be a whole number that fits an int32"),
    ("beta", lambda _: torch.nan, ValueError, "beta must be .*, got nan"),
    ("scale_a", lambda _: torch.ones(1), ValueError, "scale_a must be "),
    ("bias", lambda x: x.float(), TypeError, "bias must be torch.int32, got torch.float32"),
    ("activation", lambda _: "relu", ValueError, "activation must be None with an int32 output"),
]
BAD_OUTPUTS = [
    (lambda x: x["out"][:3], ValueError, r"out must be of shape \[8, 8\], got \[3, 8\]"),
    (lambda x: x["out"][None], ValueError, r"out must be of shape \[8, 8\], got \[1, 8, 8\]"),
    (lambda x: x["out"].to(FP64), TypeError, r"the dtype of out\) must be .*float64"),
    (lambda x: x["a"], ValueError, "out must be apart from a in memory"),
]


@pytest.mark.parametrize("allocates", [False, True])
@pytest.mark.parametrize(
    ("case", "name", "spoil", "error", "message"),
    [(FLOATS, *bad) for bad in BAD_FLOATS] + [(INTEGERS, *bad) for bad in BAD_INTEGERS],
)
def test_a_bad_argument_is_refused(case, name, spoil, error, message, allocates, device):
    """After a good call, so that the remembered choice of a back end cannot hide the fault."""
    inputs = make_inputs(case, device) | ({"out": None} if allocates else {})
    step = support.make_step("torch")
    step(**inputs)
    inputs[name] = spoil(inputs.get(name))
    harness.assert_refused(step, inputs, error, f"^gemm: {message}")


@pytest.mark.parametrize(("make", "error", "message"), BAD_OUTPUTS)
def test_a_bad_out_is_refused(make, error, message, backend, device):
    inputs = make_inputs(Case(8, 8, 8), device)
    step = support.make_step(backend)
    harness.assert_refused(step, inputs | {"out": make(inputs)}, error, message)


def test_batches_must_agree(device):
    a, b = torch.ones(2, 4, 4, device=device), torch.ones(3, 4, 4, device=device)
    with pytest.raises(ValueError, match=r"b must be of shape \[2, 4, N\], got \[3, 4, 4\]"):
        tilewright.gemm(a, b)


@pytest.mark.parametrize(("dtype", "out"), [(FP64, FP32), (FP32, FP64), (BF16, INT32)], ids=str)
def test_the_output_must_suit_the_operands(dtype, out, device):
    a = torch.ones(4, 4, dtype=dtype, device=device)
    with pytest.raises(TypeError, match=f"must be .* for {dtype} times {dtype}, got {out}"):
        tilewright.gemm(a, a, out_dtype=out)


def test_out_is_returned_and_sets_the_dtype(backend, device):
    inputs = make_inputs(Case(16, 48, out=FP32), device)
    assert tilewright.gemm(**inputs, out_dtype=FP32, backend=backend) is inputs["out"]
    with pytest.raises(TypeError, match=r"out_dtype must be None or torch\.float32, the dtype of"):
        tilewright.gemm(**inputs, out_dtype=BF16, backend=backend)


def test_batch_invariant_mode_refuses_stream_k(backend, device):
    inputs = make_inputs(Case(16, 48), device) | {"config": GemmConfig(split_k_mode="stream_k")}
    support.assert_right(inputs, backend)
    with harness.batch_invariant():
        message = "config.split_k_mode must be .* in batch-invariant mode"
        harness.assert_refused(support.make_step(backend), inputs, ValueError, message)


def test_fp16_operands_may_ask_for_an_fp16_accumulator(backend, device):
    config = GemmConfig(accumulator=FP16)
    support.assert_case(Case(16, 48, 64, FP16), backend, device, config=config)


@pytest.mark.backends("triton")
def test_triton_declines_sizes_past_32_bits(backend, device):
    a = torch.ones(1, 1, dtype=BF16, device=device).expand(1, 2**31)
    with pytest.raises(ValueError, match=r"triton back end .* sizes up to \d+, not 2147483648"):
        tilewright.gemm(a, a.T, backend=backend)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"tile": 128}, TypeError, r"tile must be None or 3 ints, \(M, N, K\), got 128"),
        ({"tile": (128, 128)}, ValueError, r"tile must be None or 3 ints"),
        ({"tile": (128, 0, 64)}, ValueError, "the N of tile must be from 1 to .* got 0"),
        ({"tile": (128, 128, 64.0)}, TypeError, "the K of tile must be an int, got 64.0"),
        ({"cluster": (2, 1, 1)}, ValueError, r"cluster must be None or 2 ints, \(M, N\)"),
        ({"stages": 0}, ValueError, "stages must be from 1"),
        ({"stages": True}, TypeError, "stages must be an int, got True"),
        ({"schedule": "fast"}, ValueError, "schedule must be one of .*'pingpong'.* got 'fast'"),
        ({"accumulator": BF16}, ValueError, "accumulator must be one of .* got torch.bfloat16"),
        ({"split_k": 0}, ValueError, "split_k must be from 1"),
        ({"split_k": None}, TypeError, "split_k must be an int, got None"),
        ({"split_k_mode": None}, ValueError, "split_k_mode must be one of 'serial', "),
    ],
)
def test_a_bad_config_is_refused(fields, error, message):
    with pytest.raises(error, match=f"^GemmConfig: {message}"):
        GemmConfig(**fields)


def test_a_config_is_a_frozen_value_with_keywords_only():
    config = GemmConfig(tile=[128, 64, 32])
    assert {config} == {GemmConfig(tile=(128, 64, 32))}
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.stages = 3
    with pytest.raises(TypeError, match="positional"):
        GemmConfig((128, 64, 32))


@pytest.mark.parametrize(
    "config",
    [
        GemmConfig(),
        GemmConfig(tile=(64, 256, 32), stages=5, cluster=(2, 1), schedule="pingpong"),
        GemmConfig(schedule="simt", accumulator=FP16, split_k=7, split_k_mode="parallel"),
    ],
)
def test_a_config_survives_its_code_a_pickle_and_a_replace(config):
    assert decode(list(config.code)) == config
    assert pickle.loads(pickle.dumps(config)).code == config.code
    assert decode(dataclasses.replace(config, stages=9).code).stages == 9
