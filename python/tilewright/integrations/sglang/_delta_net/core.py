"""One layer's work on a batch, as SGLang's attention back end has described it."""

from itertools import accumulate
from typing import Any, NamedTuple

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from tilewright import GatedDeltaPlan, gated_delta_prefill, gated_delta_step
from tilewright.integrations._alignment import aligned
from tilewright.integrations.sglang import _layers

_NULL_ROW = 0  # of the pools: SGLang pads with it, and with -1


class _Prompts(NamedTuple):
    """What a prefill takes beyond a step's arguments. All layers share it."""

    plan: GatedDeltaPlan
    has_initial_state: Tensor
    checkpoint_offsets: Tensor | None = None
    checkpoint_indices: Tensor | None = None


def run(layer: Any, batch: Any, inputs: tuple[Tensor, ...], out: Tensor) -> None:
    """`inputs` are qkv, z, g and beta. Tokens past the batch's own get zeros."""
    backend, attention, norm = get_attn_backend().linear_attn_backend, layer.attn, layer.norm
    cache, metadata = backend.state_layer_cache(attention.layer_id), backend.forward_metadata
    weights = attention.conv_weights, attention.A_log, attention.dt_bias, norm.weight
    pools, rows = (cache.conv[0], cache.temporal), metadata.mamba_cache_indices
    options = {
        "conv_bias": attention.bias,
        "eps": norm.eps,
        "gate_activation": "silu" if norm.activation == "swish" else norm.activation,
        "null_index": _NULL_ROW,
        "backend": _layers.BACKEND,
    }
    if batch.logical_forward_mode.is_decode():
        *given, out = _unpadded((*inputs, out), rows.shape[0])
        gated_delta_step(*(*given, *weights, *pools, rows), out=out, **options)
        backend._track_mamba_state_decode(batch, *pools, rows, attention.layer_id)
    else:
        if not hasattr(metadata, "tilewright_prompts"):  # SGLang makes it anew for each batch
            metadata.tilewright_prompts = _describe(batch, metadata)
        prompts = metadata.tilewright_prompts
        qkv, z, *gates, out = _unpadded((*inputs, out), prompts.plan.tokens)
        given = [aligned(qkv), aligned(z), *gates]  # one projection may also make the gates
        options |= prompts._asdict()
        gated_delta_prefill(*(*given, *weights, *pools, rows), out=out, **options)


def _unpadded(tensors: tuple[Tensor, ...], tokens: int) -> tuple[Tensor, ...]:
    """The last is the output, whose padding is zeroed."""
    if tokens == tensors[-1].shape[0]:
        return tensors
    tensors[-1][tokens:].zero_()
    return tuple(tensor[:tokens] for tensor in tensors)


def _describe(batch: Any, metadata: Any) -> _Prompts:
    starts, lengths = metadata.query_start_loc, batch.extend_seq_lens_cpu
    count = len(starts) - 1
    is_on_host = lengths is not None and len(lengths) == count
    bounds = [0, *accumulate(lengths)] if is_on_host else starts.tolist()
    plan, resumes = GatedDeltaPlan.build(bounds, starts.device), batch.extend_prefix_lens > 0
    if not metadata.has_mamba_track_mask:
        return _Prompts(plan, resumes)

    # A checkpoint for the radix cache ends where the inputs that it keeps for the convolution do.
    tracked = metadata.mamba_track_mask_indices
    offsets, rows = torch.full((2, count), -1, dtype=torch.int32, device=starts.device)
    offsets[tracked] = (metadata.track_conv_indices[:, -1] + 1 - starts[tracked]).int()
    rows[tracked] = metadata.conv_states_mask_indices.int()
    return _Prompts(plan, resumes, offsets, rows)
