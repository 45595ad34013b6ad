"""The checks that both of the indexer's ops make."""

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker


def count_tokens(op: str, name: str, tensor: Tensor) -> int:
    """Just enough checking to allocate the outputs. The op does the rest."""
    if not isinstance(tensor, Tensor):
        Checker(op).wrong_type(name, "a tensor", type(tensor).__name__)
    return tensor.shape[0] if tensor.ndim else 0


def caches(check: Checker, keys: Tensor, scales: Tensor, head_dim: int, *, written: bool) -> None:
    check.tensor("k_cache", keys, ["blocks", "page", 1, head_dim], [torch.int8], written=written)
    check.tensor("k_scale_cache", scales, [*keys.shape[:2], 1, 1], [torch.float16], written=written)
