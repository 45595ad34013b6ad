"""Compares our core with a layer's own, on small steps with weights and pools of their own."""

import copy
from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

from tilewright.integrations.vllm._delta_net.core import Core
from tilewright.integrations.vllm._trial import Normal, require_close


class Request(NamedTuple):
    tokens: int
    row: int
    resumes: bool = True
    checkpoint: tuple[int, int] = (0, 0)  # its offset and its row


_ROWS = 5
_DECODE, _FRESH = Request(1, row=2), Request(5, row=4, resumes=False)
_CUT = Request(70, row=1, checkpoint=(64, 3))
# A checkpoint is what a request that ended there would leave. vLLM's core gets that request.
_UNCUT = [Request(70, row=1), Request(64, row=3)]
_STEPS = {
    "decode": ([_DECODE, Request(1, row=1)],) * 2,
    "prefill": ([_FRESH, _CUT], [_FRESH, *_UNCUT]),
    "mixed step": ([_DECODE, _FRESH, _CUT], [_DECODE, _FRESH, *_UNCUT]),
}


def require_same_results(layer: Any, original: Callable[..., None], backend: str | None) -> None:
    """`original` is vLLM's `_forward_core`, unbound. Raises `Incompatible` if it differs."""
    device, heads = layer.A_log.device, len(layer.A_log)
    for name, (our_requests, their_requests) in _STEPS.items():
        ours, theirs = _stand_in(layer), _stand_in(layer)
        tokens, their_tokens = (sum(r.tokens for r in rs) for rs in (our_requests, their_requests))
        normal = Normal(device, layer.conv1d.weight.dtype)
        qkv, beta, g = (normal(tokens, n) for n in (len(layer.conv1d.weight), heads, heads))
        again = slice(tokens - _CUT.tokens, their_tokens - _CUT.tokens)
        their_inputs = [torch.cat([tensor, tensor[again]]) for tensor in (qkv, beta, g)]
        out, their_out = (
            normal(count, heads, layer.head_v_dim) for count in (tokens, their_tokens)
        )

        Core(ours, describe_step(our_requests, device), backend).run(qkv, beta, g, out)
        steps = {layer.prefix: describe_step(their_requests, device)}
        with override_forward_context(ForwardContext({}, steps, {})):
            original(theirs, *their_inputs, their_out)

        require_close(f"the output of a {name}", out, their_out[:tokens])
        for pool, their_pool in zip(ours.kv_cache, theirs.kv_cache, strict=True):
            require_close(f"the state after a {name}", pool[1:], their_pool[1:])


def _stand_in(layer: Any) -> Any:
    """The layer with random weights that forget slowly, and small pools."""
    conv = layer.conv1d
    normal = Normal(layer.A_log.device, conv.weight.dtype)

    def like(tensor: Tensor) -> Tensor:
        return normal(*tensor.shape, dtype=tensor.dtype) / 2

    kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    pools = tuple(normal(_ROWS, *shape, dtype=dtype) for shape, dtype in kinds)
    pools[1].div_(32)  # so that one token's write shows beside the state
    for pool in pools:
        pool[_CUT.checkpoint[1]] = pool[_CUT.row]
    bias = None if conv.bias is None else like(conv.bias)
    stand_in = copy.copy(layer)
    vars(stand_in).update(
        A_log=like(layer.A_log),
        dt_bias=like(layer.dt_bias) - 4,
        conv1d=SimpleNamespace(weight=like(conv.weight), bias=bias),
        kv_cache=pools,
    )
    return stand_in


def describe_step(requests: Sequence[Request], device: torch.device) -> Any:
    """The metadata that vLLM builds for these requests, whose decodes come first."""

    def tensor(values: Sequence[int], device: torch.device = device) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    lengths = [request.tokens for request in requests]
    bounds, decodes = [0, *accumulate(lengths)], lengths.count(1)
    step = GDNAttentionMetadata(
        num_prefills=len(requests) - decodes,
        num_prefill_tokens=bounds[-1] - decodes,
        num_decodes=decodes,
        num_decode_tokens=decodes,
        num_spec_decodes=0,
        num_spec_decode_tokens=0,
        num_actual_tokens=bounds[-1],
        non_spec_query_start_loc=tensor(bounds),
        non_spec_state_indices_tensor=tensor([request.row for request in requests]),
    )
    if step.num_prefills:
        step.has_initial_state = tensor([request.resumes for request in requests]).bool()
        step.prefill_has_initial_state = step.has_initial_state[decodes:]
        step.prefill_state_indices = step.non_spec_state_indices_tensor[decodes:]
        step.prefill_query_start_loc = step.non_spec_query_start_loc[decodes:] - decodes
        blocks = compute_causal_conv1d_metadata(tensor(bounds, torch.device("cpu")), device=device)
        step.nums_dict, step.batch_ptr, step.token_chunk_offset_ptr = blocks
    offsets, rows = map(list, zip(*(request.checkpoint for request in requests), strict=True))
    if any(offsets):
        step.checkpoint = MambaPrefillCheckpointMetadata(
            tensor(offsets), tensor(rows), offsets=offsets, query_lens=lengths
        )
    return step
