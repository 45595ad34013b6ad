"""The prolog's arguments as back ends get them, in the registered op's order.

Every call carries the `Plain` weights, in the contract's shapes and with any strides. What a back
end's `pack` made of them, once per layer, comes back in every call as `packed`, with the back end's
name as `layout`. A back end that needs them declines any other `layout`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Plain(NamedTuple):
    w_qb: Tensor
    w_qb_scale: Tensor
    wk: Tensor
    w_proj: Tensor
    ln_gamma: Tensor
    ln_beta: Tensor
    hadamard_q: Tensor | None
    hadamard_k: Tensor | None


class Prolog(NamedTuple):
    x: Tensor
    q_norm: Tensor
    q_norm_scale: Tensor
    cos: Tensor
    sin: Tensor
    slots: Tensor
    k_cache: Tensor
    k_scale_cache: Tensor
    q: Tensor
    q_scale: Tensor
    head_weights: Tensor
    eps: float
    is_neox: bool
    w_qb: Tensor
    w_qb_scale: Tensor
    wk: Tensor
    w_proj: Tensor
    ln_gamma: Tensor
    ln_beta: Tensor
    hadamard_q: Tensor | None
    hadamard_k: Tensor | None
    layout: str
    packed: Sequence[Tensor]


def head_weight_factor(heads: int, head_dim: int) -> float:
    """`n ** -0.5 * d ** -0.5`, to be applied as one fp32 number."""
    return float(max(heads * head_dim, 1) ** -0.5)
