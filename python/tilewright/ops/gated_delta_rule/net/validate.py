"""What the delta net's ops accept."""

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gated_delta_rule import validate as rule
from tilewright.ops.gated_delta_rule.net.calls import (
    HISTORY,
    MAX_DRAFTS,
    TAPS,
    Prefill,
    Step,
    is_checkpoint,
    sizes_of,
)

_FLOATS = (*HALF_DTYPES, torch.float32)
_ACTIVATIONS = ("silu", "sigmoid")


def step(check: Checker, call: Step) -> None:
    plain = call._replace(draft_records=None)  # which `sizes_of` would trust
    _layer(check, plain)
    if call.cu_seqlens is None:
        sequences = call.qkv.shape[0]
    else:
        rule.bounds(check, call.cu_seqlens)
        sequences = call.cu_seqlens.shape[0] - 1
    has_columns = isinstance(call.state_indices, Tensor) and call.state_indices.dim() > 1
    if call.draft_records is not None:
        _records(check, call.draft_records, sum(sizes_of(plain).record_parts))
        has_columns = False
    shape: list[int | str] = [sequences, "S"] if has_columns else [sequences]
    check.tensor("state_indices", call.state_indices, shape, INDEX_DTYPES)
    drafts = call.drafts
    check.integer("the columns of state_indices", drafts, min=1, max=MAX_DRAFTS)
    check.integer("the columns of conv_state", call.conv_state.shape[2], min=HISTORY - 1 + drafts)
    if call.num_accepted_tokens is not None:
        check.tensor("num_accepted_tokens", call.num_accepted_tokens, [sequences], INDEX_DTYPES)


def step_indices(check: Checker, call: Step) -> None:
    """The counts of a sequence whose first index is padding may be anything."""
    indices = _rows(check, call, "state_indices", call.draft_indices)
    real, drafts = (indices[:, 0] >= 0).nonzero()[:, 0].tolist(), call.drafts
    if call.cu_seqlens is not None:
        rule.bound_values(check, call.cu_seqlens, call.qkv.shape[0])
        lengths = call.cu_seqlens.diff().tolist()
        for n in real:
            check.integer(f"the tokens of sequence {n}", lengths[n], min=0, max=drafts)
    if call.num_accepted_tokens is not None:
        accepted = call.num_accepted_tokens.tolist()
        for n in real:
            check.integer(f"num_accepted_tokens[{n}]", accepted[n], min=1, max=drafts)


def prefill(check: Checker, call: Prefill) -> None:
    _layer(check, call)
    check.integer("the columns of conv_state", call.conv_state.shape[2], min=HISTORY)
    rule.bounds(check, call.cu_seqlens, "plan")
    if call.cu_seqlens.dtype != torch.int32 or call.cu_seqlens.stride(0) != 1:
        check.wrong_value("cu_seqlens", "a plan's, in contiguous int32", "another tensor")
    sequences = call.cu_seqlens.shape[0] - 1
    tables = (call.order, call.chunk_offsets, call.chunk_indices, call.sequence_count)
    rule.plan_tables(check, call.qkv.shape[0], sequences, *tables)
    check.tensor("state_indices", call.state_indices, [sequences], INDEX_DTYPES)
    if call.has_initial_state is not None:
        check.tensor("has_initial_state", call.has_initial_state, [sequences], [torch.bool])
    rule.both_or_neither(
        check, call, INDEX_DTYPES, checkpoint_offsets=sequences, checkpoint_indices=sequences
    )


def prefill_indices(check: Checker, call: Prefill) -> None:
    """Any offset is lawful, and the index of one that means no checkpoint may be anything."""
    homes = _rows(check, call, "state_indices", call.state_indices)
    if call.checkpoint_offsets is not None and call.checkpoint_indices is not None:
        saving = (homes >= 0) & is_checkpoint(call.checkpoint_offsets, call.cu_seqlens.diff())
        rows = torch.cat([homes, call.checkpoint_indices[saving]])
        _rows(check, call, "checkpoint_indices, with state_indices,", rows)


def _layer(check: Checker, call: Step | Prefill) -> None:
    check.tensor("qkv", call.qkv, ["T", "C"], _FLOATS)
    (tokens, channels), dtype = call.qkv.shape, call.qkv.dtype
    check.tensor("z", call.z, [tokens, "HV", "V"], [dtype])
    value_heads, value_dim = call.z.shape[1:]
    check.tensor("state", call.state, ["rows", value_heads, value_dim, "K"], _FLOATS, written=True)
    same_or_fp32 = (dtype, torch.float32)
    shape: list[int | str] = ["rows", channels, "columns"]
    check.tensor("conv_state", call.conv_state, shape, same_or_fp32, written=True)
    _heads(check, call)
    check.tensor("g", call.g, [tokens, value_heads], same_or_fp32)
    check.tensor("beta", call.beta, [tokens, value_heads], same_or_fp32)
    check.tensor("conv_weight", call.conv_weight, [channels, TAPS], same_or_fp32)
    if call.conv_bias is not None:
        check.tensor("conv_bias", call.conv_bias, [channels], same_or_fp32)
    check.tensor("A_log", call.A_log, [value_heads], same_or_fp32)
    check.tensor("dt_bias", call.dt_bias, [value_heads], same_or_fp32)
    check.tensor("norm_weight", call.norm_weight, [value_dim], same_or_fp32)
    check.tensor("out", call.o, call.z.shape, [dtype], written=True)
    check.epsilon("eps", call.eps)
    if call.gate_activation not in _ACTIVATIONS:
        expected = " or ".join(map(repr, _ACTIVATIONS))
        check.wrong_value("gate_activation", expected, repr(call.gate_activation))
    rule.null_index(check, call.null_index)


def _records(check: Checker, records: Tensor, width: int) -> None:
    check.tensor("draft_records", records, ["rows", "S - 1", width], [torch.float32], written=True)
    check.integer(
        "the records in a row of draft_records", records.shape[1], min=0, max=MAX_DRAFTS - 1
    )


def _heads(check: Checker, call: Step | Prefill) -> None:
    heads, value_heads, key_dim, value_dim, _ = sizes_of(call)
    rule.head_size(check, "z", value_dim)
    rule.head_size(check, "state", key_dim)
    width, values = call.qkv.shape[1], value_heads * value_dim
    divides = value_heads % heads == 0 if heads > 0 else heads == value_heads == 0
    if not divides or width != 2 * heads * key_dim + values:
        expected = f"2 * H * {key_dim} + {values}, for an H that divides {value_heads} value heads"
        check.wrong_value("the width of qkv", expected, width)


def _rows(check: Checker, call: Step | Prefill, name: str, indices: Tensor) -> Tensor:
    """Checks the values of `indices`, and returns them with -1 for `null_index`."""
    indices = indices.masked_fill(indices == call.null_index, -1)
    check.indices(name, indices, sizes_of(call).rows, distinct=True)
    return indices
