"""The delta rule on an Ascend NPU: PyTorch up to w and u, then the kernels of csrc/, in fp32.

It has run on Huawei's CPU simulator only.
"""

from functools import partial

import torch
from torch import Tensor

from tilewright._runtime.ascend import Kernels, padded
from tilewright._runtime.backend import Declined, Launch, do_nothing
from tilewright.ops.gated_delta_rule import pool, windows
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent, on_a_copy
from tilewright.ops.gated_delta_rule.tables import CHUNK


def chunk_gated_delta_rule(call: Chunk) -> Launch[Chunk]:
    kernels = Kernels("gated_delta_rule", call.q.device)
    if call.state is not None and call.state.dtype == torch.float16:
        raise Declined("it takes states in fp32 and bf16, not fp16")
    if 0 in call.v.shape[2:]:
        return do_nothing
    return torch.autocast(call.q.device.type, enabled=False)(partial(_prefill, kernels))


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    """A decode step is one short chunk for each sequence."""
    if call.initial_state is not None:
        return on_a_copy(recurrent_gated_delta_rule, call)
    prefill = chunk_gated_delta_rule(_as_chunk(call))
    return lambda call: prefill(_as_chunk(call))


def _as_chunk(call: Recurrent) -> Chunk:
    shared = call._asdict()
    shared["pool"] = shared.pop("state")
    return Chunk._make(map(shared.get, Chunk._fields))


def _prefill(kernels: Kernels, call: Chunk) -> None:
    pool.write(call, advance(kernels, call, pool.read(call)))


def advance(
    kernels: Kernels, call: Chunk, starts: Tensor, watch: windows.Watch | None = None
) -> Tensor:
    """Writes the outputs, and returns the last states. It may overwrite `starts` [N, HV, K, V]."""
    running = _in_tiles(starts.mT)
    windows.write_outputs(call, partial(_finish, kernels, running, call.scale, watch))
    return running.mT[..., : call.q.shape[3], : call.v.shape[3]]


def _finish(
    kernels: Kernels,
    running: Tensor,
    scale: float,
    watch: windows.Watch | None,
    window: windows.Window,
) -> Tensor:
    """Advance `running` [N, HV, V, K] through the window, and return the window's outputs."""
    chunks, (sequences, heads, value_dim, key_dim) = len(window.q), running.shape
    states = running.new_zeros(chunks, heads, value_dim, key_dim)
    shared: dict[str, Tensor | float] = {
        "chunks": chunks,
        "heads": heads,
        "key_dim": key_dim,
        "value_dim": value_dim,
        "since_start": window.decays.since_start.contiguous(),
        "between": window.decays.between.contiguous(),
        "states": states,
        "new_values": running.new_zeros(chunks, heads, value_dim, CHUNK),
    }
    kernels.launch(
        "state_pass",
        sequences=sequences,
        first_chunk=window.first_chunk,
        chunk_offsets=window.chunk_offsets.contiguous(),
        keys=_in_tiles(window.k.mT),
        w=_in_tiles(window.w),
        u=_in_tiles(window.u.mT),
        running=running,
        **shared,
    )
    if watch:
        watch(window, states.mT[..., : window.k.shape[-1], : window.u.shape[-1]])
    o = running.new_empty(chunks, heads, CHUNK, value_dim)
    kernels.launch(
        "output", scale=scale, q=_in_tiles(window.q), k=_in_tiles(window.k), o=o, **shared
    )
    return o[..., : window.u.shape[-1]]


def _in_tiles(matrices: Tensor) -> Tensor:
    return padded(matrices, CHUNK, CHUNK)
