"""What the LoRA ops accept."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright._runtime.checks import INDEX_DTYPES, Checker
from tilewright.ops.lora import checks
from tilewright.ops.lora.calls import Apply, Expand, Shrink, Update, slices_and_rank
from tilewright.ops.lora.table import Layout

LORA_MAX_RANK = 512


def update(check: Checker, call: Update) -> None:
    _table(check, call)
    check.tensor("token_lora_ids", call.ids, ["T"], INDEX_DTYPES)
    if call.ids.shape[0] > call.max_tokens:
        expected = f"no longer than the plan's max_tokens, {call.max_tokens}"
        check.wrong_value("token_lora_ids", expected, call.ids.shape[0])


def update_indices(check: Checker, call: Update) -> None:
    check.indices("token_lora_ids", call.ids, call.max_loras)


def shrink(check: Checker, call: Shrink) -> None:
    slices, rank = _input_side(check, call)
    if not call.packed:  # or else S and R came from it
        _written_hidden(check, call, slices, rank)
    checks.ranks(check, call.ranks, slices, call.max_loras)


def expand(check: Checker, call: Expand) -> None:
    _rows(check, call, "y", call.y, checks.DTYPES, written=True)
    _slices(check, "b", call.b)
    shape: list[int | str] = [len(call.b), call.tokens, "R"]
    check.tensor("hidden", call.hidden, shape, (torch.float32, call.y.dtype))
    check.integer("the rank of hidden", call.hidden.shape[2], min=0, max=LORA_MAX_RANK)
    _b(check, call, call.hidden.shape[2], call.y.dtype)
    checks.room_in_y(check, call.y, call.b, call.offset)
    check.flag("accumulate", call.accumulate)
    checks.ranks(check, call.ranks, len(call.b), call.max_loras)


def apply(check: Checker, call: Apply) -> None:
    adapters(check, call)
    _rows(check, call, "y", call.y, [call.x.dtype], written=True)
    checks.room_in_y(check, call.y, call.b, call.offset)


def adapters(check: Checker, call: Apply) -> None:
    """All of a call but `y` and `offset`."""
    slices, rank = _input_side(check, call)
    _slices(check, "b", call.b)
    if len(call.b) != slices:
        check.wrong_value("b", f"{slices} tensors, like a", len(call.b))
    _b(check, call, rank, call.x.dtype)
    checks.ranks(check, call.ranks, slices, call.max_loras)


def _table(check: Checker, call: Update | Shrink | Expand | Apply) -> None:
    checks.table(check, call.table, Layout(call.max_loras, call.max_tokens).length)


def _rows(
    check: Checker,
    call: Shrink | Expand | Apply,
    name: str,
    tensor: Tensor,
    dtypes: Sequence[torch.dtype],
    *,
    written: bool = False,
) -> None:
    """A matrix with a row for each of the plan's tokens."""
    check.tensor(name, tensor, ["T", "columns"], dtypes, written=written)
    _table(check, call)
    if call.tokens > call.max_tokens:
        check.wrong_value(name, f"at most max_tokens = {call.max_tokens} rows long", call.tokens)
    if tensor.shape[0] != call.tokens:
        like = "the ids last given to plan.update (or, if that is elastic, the first tensor)"
        expected = f"{call.tokens} rows long, like {like}"
        check.wrong_value(name, expected, tensor.shape[0])


def _input_side(check: Checker, call: Shrink | Apply) -> tuple[int, int]:
    """Check x, a and the scale, and return S and R."""
    _rows(check, call, "x", call.x, checks.DTYPES)
    check.flag("packed", call.packed)
    _slices(check, "a", call.a)
    slices, rank = _packed_a(check, call) if call.packed else _separate_a(check, call)
    check.integer("the rank of a", rank, min=0, max=LORA_MAX_RANK)
    checks.scale(check, call.scale, call.scales, call.max_loras)
    return slices, rank


def _separate_a(check: Checker, call: Shrink | Apply) -> tuple[int, int]:
    k, dtype = call.x.shape[1], call.x.dtype
    _weights(check, "a[0]", call.a[0], (call.max_loras, "R", k), dtype)
    rank = call.a[0].shape[-2]
    for index, a in enumerate(call.a[1:], start=1):
        _weights(check, f"a[{index}]", a, (call.max_loras, rank, k), dtype)
    return len(call.a), rank


def _packed_a(check: Checker, call: Shrink | Apply) -> tuple[int, int]:
    """The other operand says how many slices share its rows."""
    if len(call.a) != 1:
        check.wrong_value("a", "one tensor, as it is packed", f"{len(call.a)} tensors")
    _weights(check, "packed a", call.a[0], (call.max_loras, "S * R", call.x.shape[1]), call.x.dtype)
    if isinstance(call, Shrink):
        _written_hidden(check, call, "S", "R")
        check.integer("the slices of hidden", call.hidden.shape[0], min=1)
    else:
        _slices(check, "b", call.b)
        _weights(check, "b[0]", call.b[0], (call.max_loras, "N", "R"), call.x.dtype)
    slices, rank = slices_and_rank(call)
    if call.a[0].shape[-2] != slices * rank:
        expected = f"{slices * rank} rows to a slot ({slices} slices of rank {rank})"
        check.wrong_value("packed a", expected, call.a[0].shape[-2])
    if call.ranks is not None:  # the same in every slice
        check.tensor("ranks", call.ranks, [call.max_loras], [torch.int32])
    return slices, rank


def _written_hidden(check: Checker, call: Shrink, slices: int | str, rank: int | str) -> None:
    shape = [slices, call.tokens, rank]
    check.tensor("hidden", call.hidden, shape, (torch.float32, call.x.dtype), written=True)


def _b(check: Checker, call: Expand | Apply, rank: int, dtype: torch.dtype) -> None:
    for index, b in enumerate(call.b):
        _weights(check, f"b[{index}]", b, (call.max_loras, "N", rank), dtype)


def _slices(check: Checker, name: str, weights: object) -> None:
    if not isinstance(weights, list | tuple):
        check.wrong_type(name, "a list or tuple of tensors, one per slice", type(weights).__name__)
    if not weights:
        check.wrong_value(name, "at least one tensor", "none")


def _weights(
    check: Checker, name: str, weights: object, shape: Sequence[int | str], dtype: torch.dtype
) -> None:
    stacked = isinstance(weights, Tensor) and weights.dim() == 4
    check.tensor(name, weights, [shape[0], 1, *shape[1:]] if stacked else shape, [dtype])
