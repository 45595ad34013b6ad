"""What the tests of a model's own layers share. They run on a Hopper GPU if SGLang sees one."""

from tests.integrations.sglang.wheel import support  # noqa: F401

# isort: split

from unittest import mock

import pytest
import torch
import triton.language as tl
from sglang.kernels.ops.gemm import fp8_kernel
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.rotary_embedding import base as rope
from sglang.srt.model_loader.utils import set_default_torch_dtype
from triton.runtime import Autotuner, interpreter

from kernels.gemm.quantize_reference import quantize_fp8
from tests.harness.interpreter import count_in_tensors
from tilewright.integrations.sglang import _layers

PLUGINS = ["tests.integrations.support", "tests.integrations.sglang.wheel.support", __name__]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK = 128

_DTYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


@pytest.fixture
def on_this_device(monkeypatch):
    torch.manual_seed(0)
    if DEVICE.type == "cpu":
        monkeypatch.setattr(_layers, "BACKEND", "torch")
        monkeypatch.setattr(rope, "_is_cpu", True)  # or it would look for vLLM's kernel
        _compute_in_bf16(monkeypatch.setattr)
        monkeypatch.setattr(Autotuner, "run", _run_untuned)
        monkeypatch.setattr(interpreter.ASTTransformer, "visit_For", count_in_tensors, False)


def _run_untuned(kernel, *args, **kwargs):
    return kernel.fn.run(*args, **kwargs, **kernel.configs[0].all_kwargs())


def _compute_in_bf16(patch):
    """Triton's interpreter holds bf16 as integers, and would add and multiply it as such."""
    builder = interpreter.interpreter_builder
    binary_op, dot = builder.binary_op, builder.create_dot

    def wide(x):
        return builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def on_floats(a, b, op):
        result = binary_op(wide(a), wide(b), op)
        is_narrow = a.dtype.scalar == tl.bfloat16 and result.data.dtype.kind == "f"
        return builder.cast_impl(result, tl.bfloat16) if is_narrow else result

    def convert(values, source, target, rounding_mode):
        """Its own truncates."""
        tensor = torch.from_numpy(values.copy()).reshape(-1).view(_DTYPES[source])
        bits = tensor.to(_DTYPES[target]).view(getattr(torch, f"uint{target.primitive_bitwidth}"))
        return bits.numpy().reshape(values.shape)

    patch(builder, "binary_op", on_floats)
    patch(builder, "create_dot", lambda a, b, *others: dot(wide(a), wide(b), *others))
    patch(interpreter, "_convert_float", convert)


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
