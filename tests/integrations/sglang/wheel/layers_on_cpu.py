"""What lets SGLang's layers, and our ops in them, run on a CPU. An engine loads it as a plug-in."""

from contextlib import nullcontext

import torch
import triton.language as tl
from triton.runtime import Autotuner, interpreter

from tests.harness.interpreter import count_in_tensors

ENTRY_POINT = f"[sglang.srt.plugins]\nlayers_on_cpu = {__name__}:allow_engines\n"

_DTYPES = {
    tl.float32: torch.float32,
    tl.float16: torch.float16,
    tl.bfloat16: torch.bfloat16,
    tl.float8e4nv: torch.float8_e4m3fn,
}


def allow_layers(patch):
    """`patch` is as pytest's `monkeypatch.setattr`."""
    from sglang.kernels.ops.attention.fla import chunk_delta_h, chunk_o, fused_recurrent, op
    from sglang.srt.models import qwen3_5

    from tilewright.integrations.sglang import _layers

    patch(_layers, "BACKEND", "torch")
    patch(qwen3_5, "_gdn_decode_fused_proj_conv", False)
    patch(torch.cpu, "device", nullcontext, raising=False)
    patch(Autotuner, "run", _run_untuned)
    patch(interpreter.ASTTransformer, "visit_For", count_in_tensors, raising=False)
    _compute_in_bf16(patch)
    # The interpreter replaces `tl.exp` as a kernel starts, too late for an alias.
    for module in fused_recurrent, chunk_delta_h, chunk_o, op:
        patch(module, "exp", lambda x: tl.exp(x))


def allow_engines():
    """With the radix cache's checkpoints, as on a GPU."""
    from sglang.srt.arg_groups import mamba_hook

    allow_layers(lambda owner, name, value, raising=True: setattr(owner, name, value))
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True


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
