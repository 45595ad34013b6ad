"""What the family's CUDA kernels ask of a call. Each `require_` raises `Declined`."""

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined, in_vectors, require_hopper, tma_supports
from tilewright._runtime.checks import HALF_DTYPES

DIM = 128
_MAX_TOKENS = 1 << 29
_MAX_HEADS = 1 << 26  # of all sequences together, or of all rows of a pool


def require_operands(tokens: Tensor, key_dim: int, value_dim: int) -> None:
    require_hopper(tokens.device)
    if tokens.dtype not in HALF_DTYPES:
        raise Declined(f"it takes fp16 and bf16, not {tokens.dtype}")
    if (key_dim, value_dim) != (DIM, DIM):
        raise Declined(f"it takes K = V = {DIM}, not {key_dim} and {value_dim}")


def require_vectors(**tensors: Tensor) -> None:
    if not in_vectors([rows for rows in tensors.values() if rows.numel()], 8):
        *others, last = tensors
        names = f"{', '.join(others)} and {last}"
        raise Declined(f"it needs {names} in contiguous rows that are aligned to 16 bytes")


def require_tma(*tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.numel() and not tma_supports(tensor):
            raise Declined(f"TMA cannot follow the strides {list(tensor.stride())}")


def require_counts(tokens: int, states: int) -> None:
    if tokens > _MAX_TOKENS or states > _MAX_HEADS:
        raise Declined(f"it takes up to {_MAX_TOKENS} tokens, and {_MAX_HEADS} states of a head")


def can_map(states: Tensor | None) -> bool:
    """Whether TMA moves these states, which is faster than value by value."""
    if states is None or states.dtype != torch.float32 or not states.numel():
        return False
    return in_vectors([states], 4) and tma_supports(states)
