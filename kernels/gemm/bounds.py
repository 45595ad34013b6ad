"""How far a right GEMM of random signed data may be from the oracle, element by element."""

import math
from typing import Any

import torch
from torch import Tensor

from kernels.gemm import reference

FP8_RUN = 128  # the most products that Hopper's short fp8 accumulator may hold

# What a sum may lose, relative to the magnitudes of its terms, beyond what its type loses.
_TF32_SLACK = 2.0**-9  # each operand is cut to 10 bits of fraction
_FP8_SLACK = 2.0**-10
# In steps of the epilogue's type: of its arithmetic, and of an activation's functions.
_EPILOGUE_STEPS, _ACTIVATION_STEPS = 4, 16
_STEEPEST = 1.13  # the greatest slope of any activation

_FORMULA = ("a", "b", "c", "alpha", "beta", "scale_a", "scale_b", "bias", "activation")


def exact(inputs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """The oracle on the keyword arguments of a call whose output has `dtype`."""
    formula = {name: inputs[name] for name in _FORMULA if name in inputs}
    result = reference.gemm(**formula, integer=dtype == torch.int32)
    return reference.saturate(result, dtype) if dtype.itemsize == 1 else result


def rounded(inputs: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """The only right result if nothing else rounds, as fp64."""
    result = exact(inputs, dtype)
    if dtype.itemsize > 1:
        return result.to(dtype).double()
    step = _step(result.abs(), dtype)
    return (result / step).round() * step


def error_bound(inputs: dict[str, Any], dtype: torch.dtype) -> Tensor | float:
    if dtype == torch.int32:
        return 0.0
    sizes = {name: _magnitude(value) for name, value in inputs.items() if name in _FORMULA}
    sizes["activation"] = None
    steps = _EPILOGUE_STEPS + (_ACTIVATION_STEPS if inputs.get("activation") else 0)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    slack = steps * torch.finfo(wide).eps * exact(sizes, wide)
    slack += _sum_slack(inputs) * exact(sizes | {"beta": 0.0, "bias": None}, wide)
    slack *= _STEEPEST
    return slack + _step(exact(inputs, dtype).abs() + slack, dtype) / 2


def _magnitude(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.double().abs()
    return abs(value) if isinstance(value, int | float) else value


def _sum_slack(inputs: dict[str, Any]) -> float:
    """Partial sums of signed data grow like the root of K, so K roundings cost about that."""
    a, b, config = inputs["a"], inputs["b"], inputs.get("config")
    if not a.is_floating_point() and not b.is_floating_point():
        return 0.0
    usual = torch.float64 if a.dtype == torch.float64 else torch.float32
    accumulator = (config and config.accumulator) or usual
    slack = torch.finfo(accumulator).eps * (8 + math.sqrt(a.shape[-1]))
    if a.dtype == torch.float32 and inputs.get("allow_tf32"):
        slack += _TF32_SLACK
    return slack + (_FP8_SLACK if a.itemsize == b.itemsize == 1 else 0.0)


def _step(magnitude: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the values of `dtype` near `magnitude`."""
    if not dtype.is_floating_point:
        return torch.ones_like(magnitude)
    limits = torch.finfo(dtype)
    return magnitude.clamp_min(limits.smallest_normal).log2().floor().exp2() * limits.eps
