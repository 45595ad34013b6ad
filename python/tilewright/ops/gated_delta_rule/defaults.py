"""What the public ops supply for their callers: the results' memory, and the scale.

This runs on every call, ahead of validation, so it checks only what it relies on.
"""

import torch
from torch import Tensor

from tilewright._runtime.checks import Checker
from tilewright.ops.gated_delta_rule import validate


def output_and_scale(
    op: str, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, scale: float | None
) -> tuple[Tensor, float]:
    tensors = isinstance(q, Tensor) and isinstance(v, Tensor)
    if not (tensors and q.dim() == v.dim() == 4 and v.layout == torch.strided):
        validate.operands(Checker(op), q, k, v)
    if out is None:
        out = torch.empty_like(v, memory_format=torch.contiguous_format)
    if scale is None:
        return out, (q.shape[3] or 1) ** -0.5
    return out, scale


def final_states(
    op: str, wanted: bool, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool
) -> Tensor | None:
    if wanted is False:
        return None
    Checker(op).flag("output_final_state", wanted)
    return new_states(op, q, v, cu_seqlens, v_first)


def new_states(op: str, q: Tensor, v: Tensor, cu_seqlens: Tensor | None, v_first: bool) -> Tensor:
    sequences, _, heads, value_dim = v.shape
    if cu_seqlens is not None:
        if not (isinstance(cu_seqlens, Tensor) and cu_seqlens.dim() == 1 and cu_seqlens.shape[0]):
            validate.bounds(Checker(op), cu_seqlens)
        sequences = cu_seqlens.shape[0] - 1
    sizes = (value_dim, q.shape[3]) if v_first is True else (q.shape[3], value_dim)
    return v.new_empty((sequences, heads, *sizes), dtype=torch.float32)
