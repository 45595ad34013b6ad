"""The Triton back end of the delta net: one launch for a step."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright._runtime import triton_support
from tilewright._runtime.backend import Launch, do_nothing, in_vectors
from tilewright.ops.gated_delta_rule.net.calls import Step, sizes_of
from tilewright.ops.gated_delta_rule.net.triton.step import step
from tilewright.ops.gated_delta_rule.triton import launch as rule

_STATE_TILE = 4096  # values of a state that a step's program holds at a time


def gated_delta_step(call: Step) -> Launch[Step]:
    rule.require(call.qkv.device)
    if not call.qkv.numel():
        return do_nothing
    sizes, (sequences, drafts) = sizes_of(call), call.draft_indices.shape
    heads, value_heads, key_dim, value_dim, rows = sizes
    group, keys = value_heads // heads, rule.tile_size(key_dim)
    spans = sequences + 2 * (call.cu_seqlens is not None)
    run = step[triton_support.grid(spans * heads)]
    scratch_size = sequences * heads * drafts * 2 * (key_dim + group * value_dim)
    fixed = (
        *(sizes.scale, len(call.qkv), sequences, drafts, heads, group, key_dim, value_dim),
        *(rows, call.null_index, int(call.gate_activation == "silu")),
        *_strides(*call[:11], call.o),
        *rule.layout(call.draft_indices, 2),
        *rule.layout(call.cu_seqlens, 1),
        *rule.layout(call.num_accepted_tokens, 1),
        *(keys, _STATE_TILE // keys, rule.tile_size(value_dim), in_vectors([call.state], 8)),
    )

    def launch(call: Step) -> None:
        scratch = call.qkv.new_empty(scratch_size, dtype=torch.float32)
        indices = rule.addresses(call.state_indices, call.cu_seqlens, call.num_accepted_tokens)
        floats = *call[:11], call.o, scratch, float(call.eps)
        run(*floats, *indices, *fixed, num_stages=1, num_warps=8)

    return triton_support.on_device(call.qkv.device, launch)


def _strides(*tensors: Tensor | None) -> Iterator[int]:
    """Only vectors are ever absent."""
    return (stride for x in tensors for stride in ((0,) if x is None else x.stride()))
