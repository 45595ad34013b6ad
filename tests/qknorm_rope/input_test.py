"""QK-norm + RoPE refuses bad input before it writes, and says what was wrong."""

from dataclasses import replace

import pytest
import torch

import tilewright
from kernels.qknorm_rope import cases
from kernels.qknorm_rope.cases import PATHS, make_inputs
from tests import harness
from tests.qknorm_rope.support import BF16, STORE, check

# The argument, what is done to it, the error, and what its message says from the op's name on.
BAD_INPUTS = [
    ("q", lambda x: x.float(), TypeError, "q must be .*float16.*, got torch.float32"),
    ("q", lambda x: x.flatten(1), ValueError, r"q must be of shape \[T, Hq, D\], got \[5, 512\]"),
    ("q", lambda x: x[..., :127], ValueError, "the head size of q must be even.*, got 127"),
    ("q", lambda x: x.new_zeros(5, 4, 514), ValueError, "the head size .* at most 512, got 514"),
    ("k", lambda x: x.half(), TypeError, "k must be torch.bfloat16, got torch.float16"),
    ("k", lambda x: x[:4], ValueError, r"k must be of shape \[5, Hk, 128\], got \[4, 2, 128\]"),
    ("k", lambda x: x[..., :64], ValueError, "k must be of shape"),
    ("q_weight", lambda x: x[:64], ValueError, r"q_weight must be of shape \[128\], got \[64\]"),
    ("k_weight", lambda x: x.half(), TypeError, "k_weight must be .*, got torch.float16"),
    ("cos_sin_cache", lambda x: x.double(), TypeError, "cos_sin_cache .*, got torch.float64"),
    ("cos_sin_cache", lambda x: x[:, :63], ValueError, "the width of cos_sin_cache .*, got 63"),
    ("cos_sin_cache", lambda x: x.repeat(1, 2), ValueError, "the width .* 128, got 256"),
    ("positions", lambda x: x.float(), TypeError, "positions must be .*, got torch.float32"),
    ("positions", lambda x: x[:4], ValueError, r"positions must be of shape \[5\], got \[4\]"),
    ("positions", lambda x: x.expand(3, -1), ValueError, "mrope_section must be given"),
    ("rope_dim", lambda x: 64, ValueError, "rope_dim must be 128, the width .*, got 64"),
    ("rope_dim", lambda x: 128.0, TypeError, "rope_dim must be an int, got 128.0"),
    ("weight_offset", lambda x: None, TypeError, "weight_offset must be a float, got None"),
    ("mrope_section", lambda x: 64, TypeError, "mrope_section must be a list .*, got int"),
    ("mrope_section", lambda x: [32, 32], ValueError, "mrope_section must be three counts"),
    ("mrope_section", lambda x: [1, 2, 3], ValueError, r"mrope_section .* 64, got \[1, 2, 3\]"),
    ("mrope_section", lambda x: [65, 0, -1], ValueError, r"mrope_section\[2\] .*, got -1"),
    ("mrope_section", lambda x: [16, 24, 24], ValueError, r"positions must be of shape \[3, 5\]"),
    ("mrope_interleaved", lambda x: True, ValueError, "mrope_section must be given"),
    ("v", lambda x: x[:, :1], ValueError, r"v must be of shape \[5, 2, 128\], got \[5, 1, 128\]"),
    ("v", lambda x: x.half(), TypeError, "v must be torch.bfloat16, got torch.float16"),
    ("k_cache", lambda x: x.float(), TypeError, "k_cache must be .*, got torch.float32"),
    ("k_cache", lambda x: x.flatten(0, 1), ValueError, "k_cache must be of shape"),
    ("v_cache", lambda x: x[:1], ValueError, r"v_cache must be of shape \[2, 16, 2, 128\]"),
    ("v_cache", lambda x: x.to(BF16), TypeError, "v_cache must be torch.float8_e4m3fn"),
    ("slots", lambda x: x.short(), TypeError, "slots must be .*, got torch.int16"),
    ("slots", lambda x: x[1:], ValueError, r"slots must be of shape \[5\], got \[4\]"),
    ("k_scale", lambda x: "1", TypeError, "k_scale must be a float, got '1'"),
    ("k_scale", lambda x: 0.0, ValueError, "k_scale must be positive"),
    ("k_scale", lambda x: 1e-50, ValueError, "k_scale must be positive"),
    ("v_scale", lambda x: -1, ValueError, "v_scale must be positive"),
    ("v_scale", lambda x: float("nan"), ValueError, "v_scale must be finite"),
    ("v_scale", lambda x: torch.ones(2), ValueError, r"v_scale must be of shape \[1\], got \[2\]"),
    ("v_scale", lambda x: torch.ones(1).half(), TypeError, "v_scale must be torch.float32"),
]


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"), BAD_INPUTS, ids=[row[0] for row in BAD_INPUTS]
)
def test_bad_input_is_refused_before_any_write(device, name, spoil, error, message):
    inputs = make_inputs(PATHS["store_fp8"], device)
    inputs[name] = spoil(inputs.get(name))
    calls = {"qknorm_rope_store": inputs}
    if name not in cases.STORE_ONLY:
        calls["qknorm_rope"] = cases.without_store(inputs)
    for op, arguments in calls.items():
        harness.assert_refused(getattr(tilewright, op), arguments, error, f"^{op}: {message}")


def test_only_an_fp8_cache_takes_a_scale(step, device):
    inputs = make_inputs(STORE, device) | {"k_scale": 0.5}
    harness.assert_refused(step, inputs, ValueError, "k_scale must be None with a torch.bfloat16")


@pytest.mark.parametrize(
    ("name", "indices", "message"),
    [
        ("positions", [0, 256], r"positions must be -1 or in \[0, 256\), got 256"),
        ("slots", [-2, 0], r"slots must be -1 or in \[0, 32\), got -2"),
        ("slots", [7, 7], "slots must be free of repeats, got 7"),
    ],
    ids=["position", "slot", "repeat"],
)
def test_check_mode_refuses_a_stray_index(step, device, name, indices, message):
    inputs = make_inputs(replace(STORE, tokens=2), device)
    with harness.check_indices():
        check(step, inputs | {name: torch.tensor([-1, -1], device=device)})
        stray = inputs | {name: torch.tensor(indices, device=device)}
        harness.assert_refused(step, stray, ValueError, message)
