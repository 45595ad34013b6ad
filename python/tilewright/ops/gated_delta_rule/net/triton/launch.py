"""The Triton back end of the delta net: one launch for a step, and five for a prefill."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from tilewright._runtime import triton_support
from tilewright._runtime.backend import Launch, do_nothing, in_vectors
from tilewright.ops.gated_delta_rule.calls import Chunk, write_zeros
from tilewright.ops.gated_delta_rule.net.calls import Prefill, Step, sizes_of
from tilewright.ops.gated_delta_rule.net.rule import as_chunk
from tilewright.ops.gated_delta_rule.net.triton.prefill import (
    convolve_chunks,
    norm_outputs,
    route_sequences,
)
from tilewright.ops.gated_delta_rule.net.triton.step import step
from tilewright.ops.gated_delta_rule.tables import CHUNK
from tilewright.ops.gated_delta_rule.triton import launch as rule
from tilewright.ops.gated_delta_rule.triton.routes import ROUTE_SIZE

_STATE_TILE = 4096  # values of a state that a step's program holds at a time
_NORM_TILE = 2048  # outputs for each program of a prefill's norm
_CHANNELS = 128  # for each program of its convolution


def gated_delta_step(call: Step) -> Launch[Step]:
    rule.require(call.qkv.device)
    if call.is_idle:
        return do_nothing
    sizes, sequences, drafts = sizes_of(call), len(call.state_indices), call.drafts
    heads, value_heads, key_dim, value_dim, rows = sizes
    group, keys = value_heads // heads, rule.tile_size(key_dim)
    spans = sequences + 2 * (call.cu_seqlens is not None)
    if not spans:
        return do_nothing
    run = step[triton_support.grid(spans * heads)]
    scratch_size = sequences * heads * drafts * 2 * (key_dim + group * value_dim)
    fixed = (
        *(sizes.scale, len(call.qkv), sequences, drafts, heads, group, key_dim, value_dim),
        *(rows, call.null_index, int(call.gate_activation == "silu")),
        *_strides(*call[:11], call.o),
        *rule.layout(call.draft_records, 3)[1:],
        *rule.layout(call.draft_indices, 2),
        *rule.layout(call.cu_seqlens, 1),
        *rule.layout(call.num_accepted_tokens, 1),
        *(keys, _STATE_TILE // keys, rule.tile_size(value_dim), in_vectors([call.state], 8)),
    )

    def launch(call: Step) -> None:
        scratch = call.qkv.new_empty(scratch_size, dtype=torch.float32)
        indices = rule.addresses(call.state_indices, call.cu_seqlens, call.num_accepted_tokens)
        floats = *call[:11], call.o, call.draft_records, scratch, float(call.eps)
        run(*floats, *indices, *fixed, num_stages=1, num_warps=8)

    return triton_support.on_device(call.qkv.device, launch)


def gated_delta_prefill(call: Prefill) -> Launch[Prefill]:
    rule.require(call.qkv.device)
    if not (call.qkv.numel() and len(call.state_indices)):
        return write_zeros
    route, convolve = _router(call), _convolution(call)
    finish = _rule_and_norm(call) if call.state.numel() else lambda call, _: write_zeros(call)

    def launch(call: Prefill) -> None:
        scratch = _Scratch.of(call)
        for stage in (route, convolve, finish):
            stage(call, scratch)

    return triton_support.on_device(call.qkv.device, launch)


class _Scratch(NamedTuple):
    """What a prefill's kernels hand each other."""

    mixed: Tensor
    homes: Tensor
    routes: Tensor

    @classmethod
    def of(cls, call: Prefill) -> "_Scratch":
        sequences, new = len(call.state_indices), call.qkv.new_empty
        homes = new(sequences, dtype=torch.int64)
        return cls(new(call.qkv.shape), homes, homes.new_empty(sequences, ROUTE_SIZE.value))


_Stage = Callable[[Prefill, _Scratch], None]


def _router(call: Prefill) -> _Stage:
    sequences = len(call.state_indices)
    run = route_sequences[triton_support.grid(sequences)]
    fixed = (
        *(len(call.qkv), sequences, sizes_of(call).rows, call.null_index),
        *(number for x in _per_sequence(call) for number in rule.layout(x, 1)),
    )

    def launch(call: Prefill, scratch: _Scratch) -> None:
        addresses = rule.addresses(call.cu_seqlens, *_per_sequence(call))
        run(scratch.homes, scratch.routes, *addresses, *fixed, num_warps=1)

    return launch


def _convolution(call: Prefill) -> _Stage:
    (tokens, channels), sequences = call.qkv.shape, len(call.state_indices)
    slots = tokens // CHUNK + sequences
    run = convolve_chunks[triton_support.grid(slots * triton.cdiv(channels, _CHANNELS), channels)]
    fixed = (
        *(tokens, sequences, channels),
        *_strides(call.qkv, call.conv_weight, call.conv_bias, call.conv_state),
        *(_CHANNELS, in_vectors([call.qkv], 8)),
    )

    def launch(call: Prefill, scratch: _Scratch) -> None:
        tensors = call.qkv, call.conv_weight, call.conv_bias, call.conv_state
        run(*tensors, *scratch, call.cu_seqlens.data_ptr(), *fixed, num_stages=1)

    return launch


def _rule_and_norm(call: Prefill) -> _Stage:
    tokens, heads, value_dim = call.z.shape
    sample, values = _rule_call(call, _Scratch.of(call)), rule.tile_size(value_dim)
    apply_rule, pairs = rule.prefill(sample), _NORM_TILE // values
    run = norm_outputs[triton_support.grid(triton.cdiv(tokens * heads, pairs))]
    fixed = (
        *(tokens * heads, heads, value_dim, int(call.gate_activation == "silu")),
        *_strides(sample.o[0], call.z, call.norm_weight, call.o),
        *(pairs, values, in_vectors([sample.o, call.z, call.o], 8)),
    )

    def launch(call: Prefill, scratch: _Scratch) -> None:
        chunk = _rule_call(call, scratch)
        apply_rule(chunk, scratch.routes)
        run(chunk.o, call.z, call.norm_weight, call.o, float(call.eps), *fixed)

    return launch


def _rule_call(call: Prefill, scratch: _Scratch) -> Chunk:
    """Before their norm, outputs may lie outside fp16's range, so there they stay in fp32."""
    is_fp16 = call.o.dtype == torch.float16
    raw = call.o.new_empty(call.o.shape, dtype=torch.float32) if is_fp16 else None
    return as_chunk(call, scratch.mixed, raw, scratch.homes)


def _per_sequence(call: Prefill) -> tuple[Tensor | None, ...]:
    checkpoints = call.checkpoint_offsets, call.checkpoint_indices
    return call.state_indices, call.has_initial_state, *checkpoints


def _strides(*tensors: Tensor | None) -> Iterator[int]:
    """Only vectors are ever absent."""
    return (stride for x in tensors for stride in ((0,) if x is None else x.stride()))
