"""The prolog's arguments as back ends get them, in the registered op's order.

Every call carries the `Plain` weights, in the contract's shapes and with any strides. What a back
end's `pack` made of them, once per layer, comes back in every call as `packed`, with the back end's
name as `layout`. A back end that needs them declines any other `layout`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 128  # an e4m3 operand has a scale for so many values of K, and columns of `w_qb`
LARGEST_FP8, LEAST_PEAK = 448.0, 1e-4  # an fp8 row's scale is at least their ratio


class Plain(NamedTuple):
    w_qb: Tensor
    w_qb_scale: Tensor | None
    wk: Tensor
    w_proj: Tensor
    ln_gamma: Tensor
    ln_beta: Tensor
    hadamard_q: Tensor | None
    hadamard_k: Tensor | None


class Prolog(NamedTuple):
    x: Tensor
    q_norm: Tensor
    q_norm_scale: Tensor | None
    cos: Tensor
    sin: Tensor
    slots: Tensor
    k_cache: Tensor
    k_scale_cache: Tensor | None
    q: Tensor
    q_scale: Tensor | None
    head_weights: Tensor
    eps: float
    is_neox: bool
    w_qb: Tensor
    w_qb_scale: Tensor | None
    wk: Tensor
    w_proj: Tensor
    ln_gamma: Tensor
    ln_beta: Tensor
    hadamard_q: Tensor | None
    hadamard_k: Tensor | None
    layout: str
    packed: Sequence[Tensor]
    positions: Tensor | None = None
    power_of_two: bool = False


def is_fp8(w: Plain | Prolog) -> bool:
    """Whether the queries and the cache are in the engines' format."""
    return w.w_qb.dtype != torch.int8


def rope_width(call: Prolog) -> int:
    """A table has one angle for each pair of values."""
    return call.cos.shape[1] * (2 if is_fp8(call) else 1)


def head_weight_factor(heads: int, head_dim: int) -> float:
    """`n ** -0.5 * d ** -0.5`, to be applied as one fp32 number."""
    return float(max(heads * head_dim, 1) ** -0.5)
