"""Compares our layer and builder with vLLM's, on small batches with random weights."""

import copy
import dataclasses
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointMetadata
from vllm.v1.attention.backend import CommonAttentionMetadata

from tilewright import GATED_DELTA_CHUNK as CHUNK
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.vllm._delta_net.builder import Builder


class Request(NamedTuple):
    tokens: int
    row: int  # with drafts, the first of several
    start: int = 128  # the tokens that it has had
    checkpoint: tuple[int, int] = (0, 0)  # its offset and its row
    accepted: int = 0  # of its last drafts, if these tokens are drafts


_BLOCK = 1024  # tokens: no request here leaves its first block
_DECODE, _FRESH = Request(1, row=2), Request(5, row=4, start=0)
_CUT = Request(70, row=1, checkpoint=(CHUNK, 3))
# A checkpoint is what a request that ended there would leave. vLLM's layer gets that request.
_UNCUT = [Request(70, row=1), Request(CHUNK, row=3)]
_BATCHES = {
    "decode": ([_DECODE, Request(1, row=1)],) * 2,
    "prefill": ([_FRESH, _CUT], [_FRESH, *_UNCUT]),
    "mixed step": ([_DECODE, _FRESH, _CUT], [_DECODE, _FRESH, *_UNCUT]),
}
_DRAFTS_ROW = 5

# Of vLLM's metadata, what ours has in another form, and what only describes other kernels' work.
_UNDERSTOOD = (
    *("num_actual_tokens", "num_decode", "num_prefill", "num_spec_decode", "num_accepted_tokens"),
    *("checkpoint", "has_initial_state", "prefill_", "spec_", "non_spec_", "uniform_spec_"),
    *("nums_dict", "batch_ptr", "token_chunk_offset_ptr", "convolve_decodes_separately"),
    *("flashinfer_checkpoint_plan", "chunk_indices", "chunk_offsets"),
)


def require_same_results(layer: Any) -> None:
    """`layer` is not yet served, and stays as it is. Raises `Incompatible` if ours differs."""
    batches = dict(_BATCHES)
    if layer.num_spec:
        drafts = Request(layer.num_spec + 1, _DRAFTS_ROW, accepted=2)
        batches["step with drafts"] = ([drafts, _FRESH],) * 2
    for name, (our_requests, their_requests) in batches.items():
        ours, theirs = _stand_in(layer), _stand_in(layer)
        ours.serve()
        tokens, their_tokens = (sum(r.tokens for r in rs) for rs in (our_requests, their_requests))
        normal = Normal(layer.A_log.device, layer.conv1d.weight.dtype)
        inputs = normal(tokens, sum(_widths(layer)))
        again = inputs[tokens - _CUT.tokens : their_tokens - _CUT.tokens]

        their_batch = describe(theirs, their_requests, Builder.__base__)
        _require_understood(their_batch)
        out = forward(ours, describe(ours, our_requests), inputs)
        their_out = forward(theirs, their_batch, torch.cat([inputs, again]))

        require_close(f"the output of a {name}", out, their_out[:tokens])
        for pool, their_pool in zip(ours.kv_cache, theirs.kv_cache, strict=True):
            require_close(f"the state after a {name}", pool[1:], their_pool[1:])


def forward(layer: Any, batch: Any, inputs: Tensor) -> Any:
    context = ForwardContext({layer.prefix: layer}, {layer.prefix: batch}, {})
    with override_forward_context(context):
        return layer.forward_cuda(inputs)


def describe(layer: Any, requests: Sequence[Request], builder_type: Any = Builder) -> Any:
    """The metadata that a builder makes of these requests."""
    device, config = layer.A_log.device, layer.vllm_config

    def host(values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    # A layer keeps what it finds out for its spec, and the real one must wait for the others.
    spec = dataclasses.replace(copy.copy(layer).get_kv_cache_spec(config), block_size=_BLOCK)
    builder = builder_type(spec, [layer.prefix], config, device)
    bounds = host([0, *accumulate(r.tokens for r in requests)])
    ends = host([r.start + r.tokens for r in requests])
    drafts = range(layer.num_spec + 1)
    rows = host([[r.row + n * bool(r.accepted) for n in drafts] for r in requests])
    common = CommonAttentionMetadata(
        query_start_loc=bounds.to(device),
        query_start_loc_cpu=bounds,
        seq_lens=ends.to(device),
        seq_lens_cpu_upper_bound=ends,
        num_reqs=len(requests),
        num_actual_tokens=int(bounds[-1]),
        max_query_len=max(r.tokens for r in requests),
        max_seq_len=int(ends.max()),
        block_table_tensor=rows.to(device),
        slot_mapping=torch.zeros(int(bounds[-1]), dtype=torch.int64, device=device),
        is_prefilling=host([not r.accepted and (r.tokens > 1 or not r.start) for r in requests])
        > 0,
    )

    def checkpoints(_: Any, places: list[int]) -> Any:
        offsets, rows = (
            host([requests[place].checkpoint for place in places]).T.contiguous().to(device)
        )
        return MambaPrefillCheckpointMetadata(offsets, rows) if offsets.any() else None

    builder.checkpoint_builder = SimpleNamespace(build=checkpoints)
    return builder.build(
        0,
        common,
        num_accepted_tokens=host([r.accepted or 1 for r in requests]).to(device),
        num_decode_draft_tokens_cpu=host([r.tokens - 1 if r.accepted else -1 for r in requests]),
    )


def _require_understood(batch: Any) -> None:
    """A field that we do not know may ask for anything, so it must be unset."""
    for field in dataclasses.fields(batch):
        value = getattr(batch, field.name)
        is_set = value is not field.default and (isinstance(value, Tensor) or value)
        if is_set and not field.name.startswith(_UNDERSTOOD):
            raise Incompatible(f"its metadata sets {field.name}")


def _widths(layer: Any) -> list[int]:
    """Of the two input projections."""
    ranks = layer.tp_size
    ba = 2 * layer.num_v_heads // (1 if layer.disable_tp_for_ba_proj else ranks)
    return [2 * (layer.key_dim + layer.value_dim) // ranks, ba]


def _stand_in(layer: Any) -> Any:
    """The layer with random weights that forget slowly, small pools, and no projections."""
    conv, widths = layer.conv1d, _widths(layer)
    normal = Normal(layer.A_log.device, conv.weight.dtype)

    def like(tensor: Tensor) -> Tensor:
        return normal(*tensor.shape, dtype=tensor.dtype) / 2

    rows = _DRAFTS_ROW + layer.num_spec + 1
    kinds = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    pools = tuple(normal(rows, *shape, dtype=dtype) for shape, dtype in kinds)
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
        in_proj_qkvz=lambda x: (x.split(widths, 1)[0].contiguous(), None),
        in_proj_ba=lambda x: (x.split(widths, 1)[1].contiguous(), None),
        out_proj=lambda x: (x, None),
        _fused_gdn_gated_rms_norm=None,  # it would look into out_proj
    )
    return stand_in
