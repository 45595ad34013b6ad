"""The ops before and after the products of a layer of experts. See docs/experts.md."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewright._runtime.backend import Deferred
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gemm.routing import cuda, validate
from tilewright.ops.gemm.routing import torch as pytorch
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

if TYPE_CHECKING:
    from tilewright.ops.gemm.routing.triton import launch as triton
else:
    triton = Deferred("tilewright.ops.gemm.routing.triton.launch")

SORT_BY_EXPERT = Op(
    "sort_by_expert",
    SortCall,
    "Tensor topk_ids, Tensor(a!) offsets, Tensor(b!) gather, Tensor(c!) places, Tensor? expert_map",
    family="gemm",
    backends={
        "cuda": cuda.sort_by_expert,
        "triton": triton.sort_by_expert,
        "torch": pytorch.sort_by_expert,
    },
    validate=validate.sort_by_expert,
    check_indices=validate.sort_indices,
)
COMBINE_EXPERTS = Op(
    "combine_experts",
    CombineCall,
    "Tensor parts, Tensor places, Tensor(a!) out, Tensor? weights",
    family="gemm",
    backends={
        "cuda": cuda.combine_experts,
        "triton": triton.combine_experts,
        "torch": pytorch.combine_experts,
    },
    validate=validate.combine_experts,
    check_indices=validate.combine_indices,
)


def sort_by_expert(
    topk_ids: Tensor,
    num_experts: int,
    *,
    expert_map: Tensor | None = None,
    offsets: Tensor | None = None,
    gather: Tensor | None = None,
    places: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the choices in `topk_ids`, [tokens, top_k], into rows by expert, and keeps their order.

    Returns int32 `offsets` [num_experts + 1] and `gather` [tokens * top_k] for `grouped_gemm`, and
    `places` [tokens, top_k], which has each choice's row. With `expert_map`, a choice's expert is
    `expert_map[id]`. Padding has -1 in `places`, and the last rows of `gather`, which are -1 too.
    """
    check = Checker(SORT_BY_EXPERT.name)
    check.integer("num_experts", num_experts, min=0)
    if offsets is None or gather is None or places is None:
        validate.choices(check, topk_ids, None)
    if offsets is None:
        offsets = topk_ids.new_empty(num_experts + 1, dtype=torch.int32)
    elif isinstance(offsets, Tensor) and offsets.shape != (num_experts + 1,):
        check.wrong_value("offsets", f"of shape [{num_experts + 1}]", list(offsets.shape))
    if gather is None:
        gather = topk_ids.new_empty(topk_ids.numel(), dtype=torch.int32)
    if places is None:
        places = topk_ids.new_empty(topk_ids.shape, dtype=torch.int32)
    SORT_BY_EXPERT(SortCall(topk_ids, offsets, gather, places, expert_map), backend)
    return offsets, gather, places


def combine_experts(
    parts: Tensor,
    places: Tensor,
    weights: Tensor | None = None,
    *,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """`out[t]` is the sum over j of `weights[t, j] * parts[places[t, j]]`, less any padding.

    `parts` is [rows, N] in 16 bits. `places`, and the fp32 `weights`, are [tokens, top_k].
    """
    if out is None:
        shape = validate.combined_shape(Checker(COMBINE_EXPERTS.name), parts, places)
        out = parts.new_empty(shape)
    COMBINE_EXPERTS(CombineCall(parts, places, out, weights), backend)
    return out
