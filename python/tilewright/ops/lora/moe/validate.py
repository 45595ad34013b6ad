"""What the experts' ops accept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.lora import checks
from tilewright.ops.lora.moe.calls import Apply, Update, layout_of
from tilewright.ops.lora.validate import LORA_MAX_RANK


def same_tokens(op: str, ids: object, topk_ids: object) -> None:
    """`update` refuses whatever has no length."""
    lengths = [x.shape[0] for x in (ids, topk_ids) if isinstance(x, Tensor) and x.ndim]
    if len(lengths) == 2 and lengths[0] != lengths[1]:
        expected = f"{lengths[0]} rows long, like token_lora_ids"
        Checker(op).wrong_value("topk_ids", expected, lengths[1])


def update(check: Checker, call: Update) -> None:
    checks.table(check, call.table, layout_of(call).length)
    check.tensor("token_lora_ids", call.ids, ["T"], INDEX_DTYPES)
    check.tensor("topk_ids", call.topk_ids, ["T", call.top_k], INDEX_DTYPES)
    _fits(check, call, "topk_ids", call.topk_ids.shape[0])
    if call.expert_map is not None:
        check.tensor("expert_map", call.expert_map, ["experts"], INDEX_DTYPES)
    if call.adapter_enabled is not None:
        check.tensor("adapter_enabled", call.adapter_enabled, ["slots"], [torch.int32])
        if (slots := call.adapter_enabled.shape[0]) < call.max_loras:
            check.wrong_value("adapter_enabled", f"at least {call.max_loras} long", slots)


def update_indices(check: Checker, call: Update) -> None:
    tokens = min(len(call.ids), len(call.topk_ids))
    check.indices("token_lora_ids", call.ids[:tokens], call.max_loras)
    experts = call.num_experts if call.expert_map is None else len(call.expert_map)
    check.indices("topk_ids", call.topk_ids[:tokens], experts)
    if call.expert_map is not None:
        check.indices("expert_map", call.expert_map, call.num_experts)


def apply(check: Checker, call: Apply) -> None:
    per_pair = isinstance(call.x, Tensor) and call.x.dim() > 2
    check.tensor("x", call.x, ["T", call.top_k, "K"] if per_pair else ["T", "K"], checks.DTYPES)
    checks.table(check, call.table, layout_of(call).length)
    _fits(check, call, "x", call.tokens)
    if call.x.shape[0] != call.tokens:
        expected = f"{call.tokens} rows long, like the ids last given to plan.update"
        check.wrong_value("x", expected, call.x.shape[0])
    check.tensor("y", call.y, [call.tokens, call.top_k, "columns"], [call.x.dtype], written=True)

    _matrices(check, call)
    checks.room_in_y(check, call.y, call.b, call.offset)
    checks.scale(check, call.scale, call.scales, call.max_loras)
    checks.ranks(check, call.ranks, len(call.a), call.max_loras)
    if call.topk_weights is not None:
        check.tensor("topk_weights", call.topk_weights, [call.tokens, call.top_k], [torch.float32])
    check.flag("accumulate", call.accumulate)


def _fits(check: Checker, call: Update | Apply, name: str, tokens: int) -> None:
    if tokens > call.max_tokens:
        check.wrong_value(name, f"at most max_tokens = {call.max_tokens} rows long", tokens)


def _matrices(check: Checker, call: Apply) -> None:
    for name, slices in (("a", call.a), ("b", call.b)):
        if not isinstance(slices, list | tuple):
            check.wrong_type(name, "a list or tuple of tensors", type(slices).__name__)
    if not call.a or len(call.b) != len(call.a):
        got = f"{len(call.a)} and {len(call.b)}"
        check.wrong_value("a and b", "one tensor each for every slice, and at least one", got)
    for index, (a, b) in enumerate(zip(call.a, call.b, strict=True)):
        rank = call.a[0].shape[2] if index else "R"
        _weights(check, call, f"a[{index}]", a, [rank, call.x.shape[-1]])
        _weights(check, call, f"b[{index}]", b, ["N", a.shape[2]])
    check.integer("the rank of a", call.a[0].shape[2], min=0, max=LORA_MAX_RANK)


def _weights(
    check: Checker, call: Apply, name: str, weights: object, matrix: Sequence[int | str]
) -> None:
    shared = isinstance(weights, Tensor) and weights.dim() == 4 and weights.shape[1] == 1
    experts = 1 if shared else call.num_experts
    check.tensor(name, weights, [call.max_loras, experts, *matrix], [call.x.dtype])
