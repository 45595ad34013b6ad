"""What the tests of a model's own layers share. Stand-ins are used only where there is no GPU."""

from tests.integrations.sglang.wheel import support  # noqa: F401

# isort: split

from unittest import mock

import pytest
import torch
from sglang.kernels.ops.gemm import fp8_kernel
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.model_loader.utils import set_default_torch_dtype

from kernels.gemm.quantize_reference import quantize_fp8
from tests.integrations.sglang.wheel import layers_on_cpu

PLUGINS = ["tests.integrations.support", "tests.integrations.sglang.wheel.support", __name__]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK = 128


@pytest.fixture
def on_this_device(monkeypatch):
    torch.manual_seed(0)
    if DEVICE.type == "cpu":
        layers_on_cpu.allow_layers(monkeypatch.setattr)
        monkeypatch.setattr(rope, "_is_cpu", True)  # or it would look for vLLM's kernel


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def build(kind, *args, **kwargs):
    """A layer in bf16 as a loader would make it, with random weights."""
    with set_default_torch_dtype(torch.bfloat16), DEVICE:
        layer = kind(*args, **kwargs)
    for weight in layer.parameters():
        weight.data.copy_(normal(*weight.shape) * weight.shape[-1] ** (-0.5 * (weight.dim() > 1)))
    return layer


def rewrite_method(rewrite, owner, name, *edits):
    """`rewrite` defines it outside its class, and we know a method by its full name."""
    rewrite(owner, name, *edits)
    getattr(owner, name).__qualname__ = f"{owner.__name__}.{name}"


def product(a, b, scale_a, scale_b):
    """`a @ b.T` in fp64."""
    a = a.double() * scale_a.repeat_interleave(BLOCK, 1)
    scale_b = scale_b.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return a @ (b.double() * scale_b[: len(b)]).T


@pytest.fixture
def deep_gemm(monkeypatch):
    """On a CPU, the oracles stand in for it and for its quantiser."""
    if DEVICE.type != "cpu":
        return

    def multiply(a, scale_a, b, scale_b, out, *_):
        out.copy_(product(a, b, scale_a, scale_b))

    def quantise(x, group, scale_ue8m0=False, **_):
        codes, scales = quantize_fp8(x, group, scale_ue8m0)
        return codes.to(torch.float8_e4m3fn), scales.float()

    monkeypatch.setattr(fp8_utils, "get_platform", lambda: mock.Mock(is_sm90=True))
    monkeypatch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
    monkeypatch.setattr(fp8_kernel, "deep_gemm_fp8_fp8_bf16_nt", multiply)
    monkeypatch.setattr(fp8_utils, "sglang_per_token_group_quant_fp8", quantise)


def quantised(kind, *sizes, block=BLOCK, scale_fmt=None, **options):
    """As `build`, from a checkpoint in block-scaled fp8."""
    config = Fp8Config(True, weight_block_size=[block, block], scale_fmt=scale_fmt)
    layer = build(kind, *sizes, quant_config=config, **options)
    for name, weight in layer.named_parameters():
        if "scale" in name:
            weight.data.uniform_(0.5, 2)
    for module in layer.modules():
        if getattr(module, "quant_method", None):
            module.quant_method.process_weights_after_loading(module)
    return layer
