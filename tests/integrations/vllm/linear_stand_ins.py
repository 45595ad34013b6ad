"""Gives vLLM on a CPU the quantised linear kernels that it takes on Hopper, with fp64 beneath."""

import sys
from types import SimpleNamespace

import torch


def stand_in_for_quantised_layers(patch):
    from vllm import _custom_ops as ops
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization import fp8
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.platforms import PlatformEnum, current_platform

    from tilewright.integrations.vllm._linear import judging

    def choose(table, prefixes):
        kernels = getattr(linear, table)[PlatformEnum.CUDA]
        kernels = [kernel for kernel in kernels if kernel.__name__.startswith(prefixes)]
        patch(linear, table, {PlatformEnum.CPU: kernels, PlatformEnum.CUDA: kernels})
        for kernel in kernels:
            for check in {"is_supported", "can_implement"} & {*dir(kernel)}:
                patch(kernel, check, classmethod(lambda *_: (True, None)))
        return kernels

    choose("_POSSIBLE_INT8_KERNELS", "Cutlass")
    choose("_POSSIBLE_FP8_KERNELS", "Cutlass")
    choose("_POSSIBLE_KERNELS", "Machete")
    blocks = choose("_POSSIBLE_FP8_BLOCK_KERNELS", ("FlashInferFp8Deep", "DeepGemm", "Cutlass"))
    flashinfer, deep_gemm = (sys.modules[kernel.__module__] for kernel in blocks[:2])

    patch(flashinfer, "per_token_group_quant_fp8", _quantise_groups)
    patch(flashinfer, "flashinfer_fp8_blockscale_gemm", _flashinfer)
    for module in flashinfer, deep_gemm:
        patch(module, "fp8_gemm_nt", _deep_gemm)
    torch.ops._C.cutlass_scaled_mm = _cutlass_into  # the wheel has it only for CUDA
    patch(ops, "cutlass_scaled_mm_azp", _cutlass_with_zeros)
    patch(ops, "scaled_int8_quant", _quantise_int8)
    patch(ops, "scaled_fp8_quant", lambda x, scale: ((x / scale).to(torch.float8_e4m3fn), scale))
    patch(ops, "machete_prepack_B", lambda words, **_: words)
    patch(ops, "machete_mm", _machete)

    patch(fp8, "cutlass_fp8_supported", lambda: True)
    patch(compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported", _always)
    patch(type(current_platform), "fp8_dtype", classmethod(lambda _: torch.float8_e4m3fn))
    patch(judging, "BACKEND", "torch")


def stand_in_for_dequantising(patch):
    """In batch-invariant mode, 4-bit layers take the ways that they do on a GPU."""
    from vllm import _custom_ops as ops
    from vllm.model_executor.determinism import batch_invariant
    from vllm.model_executor.layers.quantization import auto_awq

    no_platform = dict.fromkeys(["is_cpu", "is_xpu", "is_rocm"], lambda: False)
    patch(auto_awq, "current_platform", SimpleNamespace(**no_platform))
    patch(ops, "awq_dequantize", _dequantise_awq)
    patch(batch_invariant, "matmul_persistent", lambda a, b, bias=None: _in_fp64(a, b, bias=bias))


def _in_fp64(a, b, bias):
    return (a.double() @ b.double() + (0 if bias is None else bias)).to(a.dtype)


def _dequantise_awq(words, scales, zeros, *_):
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = ((one[..., None] >> shifts & 15).flatten(1) for one in (words, zeros))
    groups = codes.unflatten(0, (len(scales), -1)) - zeros[:, None]
    return (groups * scales[:, None]).flatten(0, 1)


def _always(*_, **__):
    return True


def _scaled(codes, scales):
    """Each scale covers an equal block, or a part of one of 128 at the end."""
    scales = scales.view(1, 1) if scales.numel() == 1 else scales
    for axis, (size, count) in enumerate(zip(codes.shape, scales.shape, strict=True)):
        if count not in (1, size):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, size)
    return codes.double() * scales


def _cutlass(a, b, scale_a, scale_b, out_dtype, bias=None):
    scale_b = scale_b.view(1, -1) if scale_b.numel() == b.shape[1] else scale_b
    y = _scaled(a.flatten(0, -2), scale_a) @ _scaled(b, scale_b)
    return (y if bias is None else y + bias).to(out_dtype).view(*a.shape[:-1], -1)


def _cutlass_into(out, a, b, scale_a, scale_b, bias):
    out.copy_(_cutlass(a, b, scale_a, scale_b, out.dtype, bias))


def _cutlass_with_zeros(a, b, scale_a, scale_b, out_dtype, azp_adj, azp, bias):
    return _cutlass(a.int() - azp, b, scale_a, scale_b, out_dtype, bias)


def _deep_gemm(a, b, out, **_):
    out.copy_(_scaled(*a) @ _scaled(*b).T)


def _flashinfer(input, weight, weight_scale, out_dtype):
    return (_scaled(*_quantise_groups(input)) @ _scaled(weight, weight_scale).T).to(out_dtype)


def _quantise_groups(x, **_):
    groups = x.float().unflatten(1, (-1, 128))
    scales = groups.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    return (groups / scales).flatten(1).to(torch.float8_e4m3fn), scales[..., 0]


def _quantise_int8(x, scale=None, azp=None, symmetric=True):
    x = x.float()
    if scale is None:
        scale = x.flatten(0, -2).abs().amax(1, keepdim=True).clamp(min=1e-10) / 126
    zero = None if symmetric else torch.ones_like(scale, dtype=torch.int32)
    codes = (x.flatten(0, -2) / scale).round() + (not symmetric)
    return codes.clamp(-128, 127).to(torch.int8).view(x.shape), scale, zero


def _machete(a, b_q, b_type, b_group_zeros, b_group_scales, b_group_size):
    nibbles = b_q[:, None] >> torch.arange(0, 32, 4)[:, None] & 15
    groups = nibbles.reshape(len(b_group_scales), -1, b_q.shape[1]).double() - b_type.bias
    weight = groups * b_group_scales[:, None]
    if b_group_zeros is not None:
        weight += b_group_zeros[:, None]
    return (a.double() @ weight.flatten(0, 1)).to(a.dtype)
