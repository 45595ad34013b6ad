"""The Triton back end of the delta rule: two launches for a prefill, and one for a decode step."""

from collections.abc import Callable, Iterable

import torch
import triton
from torch import Tensor

from tilewright._runtime import triton_support
from tilewright._runtime.backend import Declined, Launch, do_nothing, in_vectors
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent, on_a_copy, write_zeros
from tilewright.ops.gated_delta_rule.pool import key_first
from tilewright.ops.gated_delta_rule.tables import CHUNK
from tilewright.ops.gated_delta_rule.triton.decode import decode
from tilewright.ops.gated_delta_rule.triton.prefill import prepare_chunks, scan_chunks

VECTOR = 8  # values that move together
VALUES = 32  # columns of a state for each program
_STEP_BYTES = 128  # of each row that `prepare_chunks` takes at a time
_MIN_TILE = 64  # smaller heads share this variant


def chunk_gated_delta_rule(call: Chunk) -> Launch[Chunk]:
    require(call.q.device)
    if 0 in call.v.shape[2:]:
        return do_nothing
    if call.q.shape[3] == 0 or call.sequences == 0:
        return write_zeros
    return triton_support.on_device(call.q.device, prefill(call))


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    require(call.q.device)
    if call.initial_state is not None:
        return on_a_copy(recurrent_gated_delta_rule, call)
    if call.o.numel() == 0:
        return do_nothing
    if call.q.shape[3] == 0:
        return write_zeros
    (batches, tokens, heads, value_dim), key_dim = call.v.shape, call.q.shape[3]
    states, is_kda = key_first(call, call.state), call.g.dim() == 4
    run = decode[triton_support.grid(batches * heads * triton.cdiv(value_dim, VALUES))]
    fixed = (
        *(tokens, heads, heads // call.q.shape[2], key_dim, value_dim),
        *(stride for x in (call.q, call.k, call.v, call.o) for stride in x.stride()),
        *(len(states), *states.stride()),
        *(*layout(call.state_indices, 1), call.null_index),
        *(*layout(call.g if is_kda else call.g[..., None], 4), *gate_layout(call)),
        *(tile_size(key_dim), VALUES, vector_axis(states), is_kda, call.lower_bound is not None),
    )

    def launch(call: Recurrent) -> None:
        tensors = call.q, call.k, call.v, call.o, call.state
        inputs = addresses(call.g, call.beta, call.A_log, call.dt_bias, call.state_indices)
        run(
            *tensors, float(call.scale), float(call.lower_bound or 0), *inputs, *fixed, num_stages=1
        )

    return triton_support.on_device(call.q.device, launch)


def prefill(call: Chunk) -> Callable[..., None]:
    """The launch of a call with keys, values and sequences. It also takes `routes`, with a pool.

    Operands whose rows are not aligned vectors go through copies whose rows are. `o` may be fp32.
    """
    (batches, tokens, heads, values), keys = call.v.shape, call.q.shape[3]
    key_dim, value_dim, sequences = round_up(keys), round_up(values), call.sequences
    copy_q, copy_k, copy_v, copy_o = (not in_vectors([x], VECTOR) for x in (*call[:3], call.o))
    packed = call.cu_seqlens is not None

    slots = tokens // CHUNK + sequences if packed else batches * triton.cdiv(tokens, CHUNK)
    spans = sequences + 2 * packed
    prepare = prepare_chunks[triton_support.grid(slots * heads)]
    scan = scan_chunks[triton_support.grid(spans * heads * triton.cdiv(value_dim, VALUES))]
    sizes = (
        *(batches, tokens, sequences, heads, heads // call.q.shape[2], key_dim, value_dim),
        *layout(call.cu_seqlens, 1),
    )
    factor_count = 6 if call.q.dtype == torch.float16 else 2
    columns = _STEP_BYTES // call.q.itemsize
    for_prepare = (*layout(call.g, 3), *gate_layout(call), columns, factor_count)
    for_scan = (
        *(0 if call.state is None else len(call.state), keys, values),
        *_state_layout(call, call.state),
        *_state_layout(call, call.final_state),
        *(*layout(call.state_indices, 1), call.null_index),
        int(call.sequence_count is not None),
        *(tile_size(keys), VALUES, factor_count),
        call.state is not None and call.state.dtype == torch.float16,
    )
    options = {"num_stages": scan_stages(call), "num_warps": scan_warps(keys)}

    def launch(call: Chunk, routes: Tensor | None = None) -> None:
        q = vectorised(call.q) if copy_q else call.q
        k = vectorised(call.k) if copy_k else call.k
        v = vectorised(call.v) if copy_v else call.v
        o = call.o.new_empty(v.shape) if copy_o else call.o
        records = q.new_empty(heads, batches * tokens, 2 * key_dim + value_dim + CHUNK)
        factors = q.new_empty(heads, batches * tokens, factor_count, dtype=torch.float32)
        if tokens:
            inputs = addresses(call.g, call.beta, call.A_log, call.dt_bias, call.cu_seqlens)
            shapes = *sizes, *row_strides(q, k, v), *for_prepare
            prepare(q, k, v, records, factors, *inputs, *shapes, num_stages=1)
        states = addresses(call.state, call.final_state, call.state_indices)
        tables = addresses(call.order, call.sequence_count, call.cu_seqlens)
        shapes = *sizes, *row_strides(q, o), *for_scan
        scale = float(call.scale)
        scan(q, o, records, factors, routes, scale, *states, *tables, *shapes, **options)
        if copy_o:
            call.o.copy_(o[..., :values])

    return launch


def require(device: torch.device) -> None:
    triton_support.require_triton(device)
    if triton_support.INTERPRETING and device.type != "cpu":
        raise Declined(f"under TRITON_INTERPRET=1 it needs tensors on the CPU, not on {device}")


def tile_size(head_size: int) -> int:
    return max(_MIN_TILE, triton.next_power_of_2(head_size))


def vector_axis(states: Tensor) -> str | None:
    if in_vectors([states], VECTOR):
        return "V"
    return "K" if in_vectors([states.mT], VECTOR) else None


def scan_stages(call: Chunk) -> int:
    """Load chunks as far ahead as shared memory allows.

    Never for fp32, whose left operands are split in registers: ptxas before 13.3 is reported to
    miscompile a pipelined wgmma of that kind.
    """
    if call.q.itemsize == 4 or call.q.shape[3] > 128 or torch.version.hip:
        return 1
    return 3 if _is_hopper(call.q.device) else 2


def scan_warps(key_dim: int) -> int:
    """With four warps, the variant for 256 keys runs out of registers."""
    return 8 if key_dim > 128 else 4


def _is_hopper(device: torch.device) -> bool:
    """Tensors on a CPU, which are interpreted or only compiled for, stand in for Hopper's."""
    return device.type == "cpu" or torch.cuda.get_device_capability(device) == (9, 0)


def round_up(size: int) -> int:
    return size + -size % VECTOR


def vectorised(x: Tensor) -> Tensor:
    """A compact copy, with zeros after each row up to a whole vector."""
    copy = x.new_zeros(*x.shape[:3], round_up(x.shape[3]))
    copy[..., : x.shape[3]] = x
    return copy


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


def row_strides(*tensors: Tensor) -> Iterable[int]:
    return (stride for x in tensors for stride in x.stride()[:3])


def layout(tensor: Tensor | None, axes: int) -> tuple[int, ...]:
    """The bytes of an element, then the strides; or zeros for a tensor that is absent."""
    return (0,) * (1 + axes) if tensor is None else (tensor.itemsize, *tensor.stride())


def _state_layout(call: Chunk, states: Tensor | None) -> tuple[int, ...]:
    return layout(None if states is None else key_first(call, states), 4)


def gate_layout(call: Chunk | Recurrent) -> tuple[int, ...]:
    """The kernels' arguments from `beta_size` to `sigmoid`."""
    return (
        *layout(call.beta, 3),
        *layout(call.A_log, 1),
        *layout(call.dt_bias, 1),
        int(call.use_qk_l2norm_in_kernel),
        int(call.use_beta_sigmoid_in_kernel),
    )
