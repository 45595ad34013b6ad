"""What `gemm` accepts."""

import torch
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.checks import Checker
from tilewright.ops.gemm import block_scales
from tilewright.ops.gemm.calls import (
    ACTIVATIONS,
    GemmCall,
    activation_of,
    config_of,
    has_block_scales,
    sizes_of,
)
from tilewright.ops.gemm.config import CODE_LENGTH
from tilewright.ops.gemm.dtypes import (
    DEFAULT_OUTPUT,
    FP8_DTYPES,
    OPERAND_DTYPES,
    accumulator,
    biases,
    outputs,
)


def gemm(check: Checker, call: GemmCall) -> None:
    shape = operands(check, call.a, call.b)
    if isinstance(call.out, Tensor):
        out_dtype(check, call.out.dtype, call.a, call.b)
    check.tensor("out", call.out, shape, outputs(call.a.dtype, call.b.dtype), written=True)
    if call.c is not None:
        check.tensor("c", call.c, shape, [call.out.dtype], may_be="out")
    wide = torch.float64 in (call.a.dtype, call.b.dtype)
    check.number("alpha", call.alpha, wide=wide)
    check.number("beta", call.beta, wide=wide)
    if call.c is None and call.beta != 0:
        check.wrong_value("c", f"given when beta is {call.beta}", None)
    if call.out.dtype == torch.int32:
        check.on_every_call = _whole_factors
    check.flag("allow_tf32", call.allow_tf32)
    _epilogue(check, call)
    _config(check, call)


def operands(check: Checker, a: Tensor, b: Tensor) -> list[int]:
    """Returns the shape of the product."""
    check.tensor("a", a, _batched(a, "batch", "M", "K"), OPERAND_DTYPES)
    *batch, m, k = a.shape
    partners = [second for first, second in DEFAULT_OUTPUT if first == a.dtype]
    check.tensor("b", b, _batched(b, batch[0] if batch else "batch", k, "N"), partners)
    return [*(batch or b.shape[:-2]), m, b.shape[-1]]


def out_dtype(check: Checker, dtype: object, a: Tensor, b: Tensor) -> None:
    allowed = outputs(a.dtype, b.dtype)
    if dtype not in allowed:
        expected = f"{' or '.join(map(str, allowed))} for {a.dtype} times {b.dtype}"
        check.wrong_type("out_dtype (the dtype of out)", expected, repr(dtype))


def _whole_factors(check: Checker, call: GemmCall) -> None:
    for name, value in ("alpha", call.alpha), ("beta", call.beta):
        if not -(2**31) <= value < 2**31 or value != int(value):
            check.wrong_value(name, "a whole number that fits an int32, like the output", value)


def _batched(matrix: object, batch: int | str, *shape: int | str) -> list[int | str]:
    return [batch, *shape] if isinstance(matrix, Tensor) and matrix.dim() > 2 else [*shape]


def _epilogue(check: Checker, call: GemmCall) -> None:
    check.integer("activation", call.activation, min=0, max=len(ACTIVATIONS) - 1)
    if call.out.dtype == torch.int32 and call.activation:
        check.wrong_value("activation", "None with an int32 output", repr(activation_of(call)))
    (_block_scales if has_block_scales(call) or _tries_blocks(call) else _scales)(check, call)
    if call.bias is not None:
        dtypes = biases(call.a.dtype, call.b.dtype, call.out.dtype)
        check.tensor("bias", call.bias, [call.out.shape[-1]], dtypes)


def _tries_blocks(call: GemmCall) -> bool:
    """Several scales for each row of fp8, even if not the right number."""
    scale = call.scale_a
    if call.a.dtype not in FP8_DTYPES or not isinstance(scale, Tensor) or scale.dim() != 2:
        return False
    return scale.shape[0] == call.a.shape[-2] and scale.shape[1] > 1


def _block_scales(check: Checker, call: GemmCall) -> None:
    _, m, n, k = sizes_of(call)
    for name, operand in ("a", call.a), ("b", call.b):
        if operand.dtype not in FP8_DTYPES:
            check.wrong_type(name, "fp8, as the scales are block scales", operand.dtype)
    if k % block_scales.BLOCK:
        check.wrong_value("K", f"a multiple of {block_scales.BLOCK} with block scales", k)
    scales = {"scale_a": call.scale_a, "scale_b": call.scale_b}
    for (name, scale), shape in zip(scales.items(), block_scales.shapes(m, n, k), strict=True):
        if scale is None:
            check.wrong_value(name, f"of shape {shape}, as block scales come as a pair", None)
        check.tensor(name, scale, shape, [torch.float32])


def _scales(check: Checker, call: GemmCall) -> None:
    m, n = call.out.shape[-2:]
    for name, scale, shape in ("scale_a", call.scale_a, [m, 1]), ("scale_b", call.scale_b, [1, n]):
        if scale is None:
            continue
        if isinstance(scale, Tensor) and scale.numel() == 1:
            shape = [1] * scale.dim()
        check.tensor(name, scale, shape, [torch.float32])
        if call.out.dtype == torch.int32:
            check.wrong_value(name, "None with an int32 output (see out_dtype)", "a tensor")


def _config(check: Checker, call: GemmCall) -> None:
    if call.config is not None and len(call.config) != CODE_LENGTH:
        check.wrong_value("config", "the code of a GemmConfig", call.config)
    if (config := config_of(call)) is None:
        return
    a, b = call.a.dtype, call.b.dtype
    allowed = [accumulator(a, b), *([torch.float16] if a == b == torch.float16 else [])]
    if config.accumulator is not None and config.accumulator not in allowed:
        expected = f"{' or '.join(map(str, allowed))} for {a} times {b}"
        check.wrong_value("config.accumulator", expected, config.accumulator)
    if modes.batch_invariant and config.split_k_mode == "stream_k":
        expected = "'serial' or 'parallel' in batch-invariant mode, as stream-K cuts K by M"
        check.wrong_value("config.split_k_mode", expected, "'stream_k'")
