"""What `sort_by_expert` and `combine_experts` accept."""

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gemm.routing.calls import CombineCall, SortCall

_MAX_PAIRS = 2**31 - 1


def sort_by_expert(check: Checker, call: SortCall) -> None:
    choices(check, call.topk_ids, call.expert_map)
    check.tensor("offsets", call.offsets, ["num_experts + 1"], [torch.int32], written=True)
    if not call.offsets.shape[0]:
        check.wrong_value("offsets", "of shape [num_experts + 1]", [0])
    check.tensor("gather", call.gather, [call.topk_ids.numel()], [torch.int32], written=True)
    check.tensor("places", call.places, call.topk_ids.shape, [torch.int32], written=True)


def choices(
    check: Checker, topk_ids: Tensor, expert_map: Tensor | None, tokens: int | str = "tokens"
) -> None:
    check.tensor("topk_ids", topk_ids, [tokens, "top_k"], INDEX_DTYPES)
    if isinstance(pairs := topk_ids.numel(), int) and pairs > _MAX_PAIRS:
        check.wrong_value("topk_ids", f"at most {_MAX_PAIRS} ids", pairs)
    if expert_map is not None:
        check.tensor("expert_map", expert_map, ["experts"], INDEX_DTYPES)


def sort_indices(check: Checker, call: SortCall) -> None:
    chosen_experts(check, call.topk_ids, call.expert_map, len(call.offsets) - 1)


def chosen_experts(
    check: Checker, topk_ids: Tensor, expert_map: Tensor | None, experts: int
) -> None:
    check.indices("topk_ids", topk_ids, experts if expert_map is None else len(expert_map))
    if expert_map is not None:
        check.indices("expert_map", expert_map, experts)


def combine_experts(check: Checker, call: CombineCall) -> None:
    shape = combined_shape(check, call.parts, call.places)
    check.tensor("out", call.out, shape, [call.parts.dtype], written=True)
    if call.weights is not None:
        check.tensor("weights", call.weights, call.places.shape, [torch.float32])


def combined_shape(check: Checker, parts: Tensor, places: Tensor) -> list[int]:
    check.tensor("parts", parts, ["rows", "N"], HALF_DTYPES)
    check.tensor("places", places, ["tokens", "top_k"], INDEX_DTYPES)
    return [places.shape[0], parts.shape[1]]


def combine_indices(check: Checker, call: CombineCall) -> None:
    check.indices("places", call.places, len(call.parts))
