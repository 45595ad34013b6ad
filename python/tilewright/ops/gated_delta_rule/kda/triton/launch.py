"""The Triton prefill of KDA, in two launches. The delta rule's decode step serves both."""

import torch
import triton

from tilewright._runtime import triton_support
from tilewright._runtime.backend import Launch, do_nothing, in_vectors
from tilewright.ops.gated_delta_rule.calls import Chunk, write_zeros
from tilewright.ops.gated_delta_rule.kda.triton.prepare import kda_prepare
from tilewright.ops.gated_delta_rule.kda.triton.scan import kda_scan
from tilewright.ops.gated_delta_rule.kda.triton.stages import MILD_LOG_DECAY
from tilewright.ops.gated_delta_rule.pool import key_first
from tilewright.ops.gated_delta_rule.tables import CHUNK
from tilewright.ops.gated_delta_rule.triton.launch import (
    VALUES,
    VECTOR,
    addresses,
    gate_layout,
    layout,
    require,
    round_up,
    row_strides,
    scan_stages,
    scan_warps,
    tile_size,
    vector_axis,
    vectorised,
)

_STEP_BYTES = 64  # of each row of operands that `kda_prepare` takes at a time


def chunk_kda(call: Chunk) -> Launch[Chunk]:
    require(call.q.device)
    if 0 in call.v.shape[2:]:
        return do_nothing
    if call.q.shape[3] == 0 or call.sequences == 0:
        return write_zeros
    return triton_support.on_device(call.q.device, _prefill(call))


def _prefill(call: Chunk) -> Launch[Chunk]:
    """Tensors whose rows are not aligned vectors go through copies whose rows are.

    fp16 lacks the range for decayed rows and for states, so its MMAs take fp32 operands.
    """
    (batches, tokens, heads, values), keys = call.v.shape, call.q.shape[3]
    key_dim, value_dim, sequences = round_up(keys), round_up(values), call.sequences
    *copies, copy_o = (not in_vectors([x], VECTOR) for x in (*call[:4], call.o))
    packed, is_bf16 = call.cu_seqlens is not None, call.q.dtype == torch.bfloat16
    operands = torch.bfloat16 if is_bf16 else torch.float32
    may_be_mild = is_bf16 and call.use_qk_l2norm_in_kernel and call.lower_bound is not None

    slots = tokens // CHUNK + sequences if packed else batches * triton.cdiv(tokens, CHUNK)
    spans = sequences + 2 * packed
    prepare = kda_prepare[triton_support.grid(slots * heads)]
    scan = kda_scan[triton_support.grid(spans * heads * triton.cdiv(value_dim, VALUES))]
    sizes = (
        *(batches, tokens, sequences, slots, heads, key_dim, value_dim),
        *layout(call.cu_seqlens, 1),
    )
    columns = _STEP_BYTES // operands.itemsize
    for_prepare = (keys, *gate_layout(call), columns, call.lower_bound is not None)
    states = [None if x is None else key_first(call, x) for x in (call.state, call.final_state)]
    for_scan = (
        *(0 if call.state is None else len(call.state), keys, values),
        *(stride for x in states for stride in layout(x, 4)[1:]),
        *(*layout(call.state_indices, 1), call.null_index),
        int(call.sequence_count is not None),
        *(tile_size(keys), VALUES, *(None if x is None else vector_axis(x) for x in states)),
    )
    options = {"num_stages": scan_stages(call) if is_bf16 else 1, "num_warps": scan_warps(keys)}

    def launch(call: Chunk) -> None:
        rows = [vectorised(x) if copy else x for x, copy in zip(call[:4], copies, strict=True)]
        o = call.o.new_empty(batches, tokens, heads, value_dim) if copy_o else call.o
        width = 3 * key_dim + value_dim + CHUNK
        records = o.new_empty(heads, batches * tokens, width, dtype=operands)
        decays = o.new_empty(heads, slots, key_dim, dtype=torch.float32)
        if tokens:
            bound = float(call.lower_bound or 0)
            inputs = addresses(call.beta, call.A_log, call.dt_bias, call.cu_seqlens)
            mild = may_be_mild and bound >= MILD_LOG_DECAY
            shapes = *sizes, *row_strides(*rows), *for_prepare, mild
            prepare(*rows, records, decays, bound, *inputs, *shapes, num_stages=1)
        tensors = o, records, decays, call.state, call.final_state
        tables = addresses(call.state_indices, call.order, call.sequence_count, call.cu_seqlens)
        scan(*tensors, float(call.scale), *tables, *sizes, *row_strides(o), *for_scan, **options)
        if copy_o:
            call.o.copy_(o[..., :values])

    return launch
