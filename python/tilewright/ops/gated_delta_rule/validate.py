"""What the delta rule's ops accept."""

from collections.abc import Collection
from itertools import permutations

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES, INDEX_DTYPES, Checker
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.tables import max_chunks

GATED_DELTA_MAX_HEAD_DIM = 256
_MAX_INDEX = 2**31 - 1
_STATE_DTYPES = (torch.float32, *HALF_DTYPES)


def operands(check: Checker, q: Tensor, k: Tensor, v: Tensor) -> None:
    check.tensor("q", q, ["B", "T", "H", "K"], (*HALF_DTYPES, torch.float32))
    check.tensor("k", k, q.shape, [q.dtype])
    check.tensor("v", v, [*q.shape[:2], "HV", "V"], [q.dtype])
    head_size(check, "q", q.shape[3])
    head_size(check, "v", v.shape[3])
    heads, value_heads = q.shape[2], v.shape[2]
    if value_heads % heads if heads else value_heads:
        check.wrong_value("the heads of v", f"a multiple of the {heads} of q", value_heads)


def head_size(check: Checker, name: str, size: int) -> None:
    if size > GATED_DELTA_MAX_HEAD_DIM:
        check.wrong_value(f"the head size of {name}", f"at most {GATED_DELTA_MAX_HEAD_DIM}", size)


def null_index(check: Checker, index: int) -> None:
    check.integer("null_index", index, min=-1, max=_MAX_INDEX)


def both_or_neither(
    check: Checker, call: object, dtypes: Collection[torch.dtype], **lengths: int
) -> None:
    """Two optional vectors of the call, by their names."""
    if any(getattr(call, name) is not None for name in lengths):
        for name, other in permutations(lengths):
            if getattr(call, name) is None:
                check.wrong_value(name, f"given with {other}", None)
            check.tensor(name, getattr(call, name), [lengths[name]], dtypes)


def bounds(check: Checker, cu_seqlens: Tensor, name: str = "cu_seqlens") -> None:
    check.tensor(name, cu_seqlens, ["N + 1"], INDEX_DTYPES)
    if cu_seqlens.shape[0] == 0:
        check.wrong_value(name, "at least one bound", "none")


def bound_values(check: Checker, cu_seqlens: Tensor, tokens: int) -> None:
    values = cu_seqlens.tolist()
    for place, (last, bound) in enumerate(zip([0, *values], values, strict=False)):
        check.integer(f"cu_seqlens[{place}]", bound, min=last, max=tokens)


def plan_tables(check: Checker, tokens: int, sequences: int, *tables: Tensor | None) -> None:
    shapes = {
        "order": [sequences],
        "chunk_offsets": [sequences + 1],
        "chunk_indices": [max_chunks(tokens, sequences), 2],
        "sequence_count": [1],
    }
    for (name, shape), table in zip(shapes.items(), tables, strict=True):
        check.tensor(name, table, shape, [torch.int32])


def chunk(check: Checker, call: Chunk) -> None:
    _tokens(check, call)
    _packing(check, call)
    if call.pool is not None and call.initial_state is not None:
        check.wrong_value("initial_state", "None beside a pool", "a tensor")
    if (call.pool is None) != (call.state_indices is None):
        check.wrong_value("initial_state", "given as a pool with state_indices", None)
    if call.state is not None:
        _states(check, call, "initial_state", written=call.pool is not None)
    if call.final_state is not None:
        shape = [call.sequences, *_state_shape(call)]
        check.tensor("final_state", call.final_state, shape, [torch.float32], written=True)


def chunk_indices(check: Checker, call: Chunk) -> None:
    state_indices(check, call)
    if call.cu_seqlens is not None and call.order is None:
        bound_values(check, call.cu_seqlens, call.q.shape[1])


def recurrent(check: Checker, call: Recurrent) -> None:
    _tokens(check, call)
    _states(check, call, "state", written=True)
    if call.initial_state is not None:
        check.tensor("initial_state", call.initial_state, call.state.shape, _STATE_DTYPES)
        if call.state_indices is not None:
            check.wrong_value("state_indices", "None beside initial_state", "a tensor")


def state_indices(check: Checker, call: Chunk | Recurrent) -> None:
    if call.state_indices is not None and call.state is not None:
        indices = call.state_indices.masked_fill(call.state_indices == call.null_index, -1)
        check.indices("state_indices", indices, call.state.shape[0], distinct=True)


def _tokens(check: Checker, call: Chunk | Recurrent) -> None:
    operands(check, call.q, call.k, call.v)
    same_or_fp32 = (call.q.dtype, torch.float32)
    check.tensor("g", call.g, call.v.shape[:3], same_or_fp32)
    check.tensor("beta", call.beta, call.v.shape[:3], same_or_fp32)
    check.tensor("out", call.o, call.v.shape, [call.q.dtype], written=True, may_be="v")
    check.number("scale", call.scale)
    null_index(check, call.null_index)
    both_or_neither(check, call, same_or_fp32, A_log=call.v.shape[2], dt_bias=call.v.shape[2])
    for name in ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "state_v_first"):
        check.flag(name, getattr(call, name))


def _packing(check: Checker, call: Chunk) -> None:
    tables = (call.order, call.chunk_offsets, call.chunk_indices, call.sequence_count)
    planned = any(table is not None for table in tables)
    if call.cu_seqlens is None:
        if planned:
            check.wrong_value("cu_seqlens", "given with a plan's tables", None)
        return
    bounds(check, call.cu_seqlens, "plan" if planned else "cu_seqlens")
    batch, tokens = call.q.shape[:2]
    if batch != 1:
        check.wrong_value("the batch size of q", "1 with cu_seqlens or a plan", batch)
    if planned:
        plan_tables(check, tokens, call.sequences, *tables)


def _states(check: Checker, call: Chunk | Recurrent, name: str, *, written: bool) -> None:
    rows = call.sequences if call.state_indices is None else "rows"
    check.tensor(name, call.state, [rows, *_state_shape(call)], _STATE_DTYPES, written=written)
    if call.state_indices is not None:
        check.tensor("state_indices", call.state_indices, [call.sequences], INDEX_DTYPES)


def _state_shape(call: Chunk | Recurrent) -> tuple[int, int, int]:
    key_dim, (heads, value_dim) = call.q.shape[3], call.v.shape[2:]
    return (heads, value_dim, key_dim) if call.state_v_first else (heads, key_dim, value_dim)
