"""What the rivals of several ops need."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def vllm_ops() -> Any:
    importlib.import_module("vllm._custom_ops")  # which loads its compiled kernels
    return torch.ops._C


def deep_gemm() -> Any:
    """The DeepGEMM that vLLM ships, as vLLM sets it up."""
    library = importlib.import_module("vllm.third_party.deep_gemm")
    library.set_pdl(True)
    return library


def compiled(formula: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """With `fullgraph`, what cannot be compiled raises, and is never timed as eager code."""
    torch._dynamo.config.recompile_limit = 64  # a sweep has more shapes than the default allows
    return torch.compile(formula, dynamic=False, fullgraph=True, **options)


def for_tma(scales: Tensor) -> Tensor:
    """fp32 scales as the engines' quantisers write them: in columns that each start on 16 bytes."""
    *batch, rows, columns = scales.shape
    return scales.new_zeros(*batch, columns, rows + -rows % 4).mT[..., :rows, :].copy_(scales)


def after_a_null_row(pool: Tensor) -> Tensor:
    """A copy of a pool of states, moved down by one: vLLM takes row 0 for padding."""
    return torch.cat([pool[:1], pool])
