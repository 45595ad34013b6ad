"""The delta net in PyTorch, in fp32, around the rule of the torch or the Ascend back end.

It reads back which sequences are live.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.gated_delta_rule import pool, stages, windows
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.net.calls import (
    HISTORY,
    TAPS,
    Prefill,
    Step,
    is_checkpoint,
    sizes_of,
)
from tilewright.ops.gated_delta_rule.net.rule import as_chunk, as_short_chunks, split_heads
from tilewright.ops.gated_delta_rule.tables import CHUNK

Advance = Callable[[Chunk, Tensor, windows.Watch | None], Tensor]
"""A back end's rule: writes a call's outputs, and takes its first states to its last."""


def step(call: Step, advance: Advance | None = None) -> None:
    """Each round takes one more token of the sequences that still have one.

    With `advance`, a token is a short chunk, unless there are records, which that cannot give.
    """
    call.o.zero_()
    first, lengths, accepted, sources, rows = _live_drafts(call)
    if not len(first):
        return
    homes, columns = rows[:, 0], torch.arange(HISTORY, device=rows.device)
    history = call.conv_state.mT[homes[:, None], accepted[:, None] - 1 + columns].float()
    states = call.state[sources].float()
    if call.draft_records is not None:
        for t in range(int(accepted.max()) - 1):
            going = accepted - 1 > t
            states[going] = _replay(call, states[going], call.draft_records[homes[going], t])
        empty = lengths == 0
        call.state[homes[empty]] = states[empty].to(call.state.dtype)
        call.conv_state.mT[homes[empty], :HISTORY] = history[empty].to(call.conv_state.dtype)
    for t in range(int(lengths.max())):
        going = lengths > t
        first, lengths, rows, history, states = (
            x[going] for x in (first, lengths, rows, history, states)
        )
        token = first + t
        window = torch.cat([history, call.qkv[token, None].float()], dim=1)
        mixed = _convolve(call, window)
        if advance is None or call.draft_records is not None or call.o.numel() == 0:
            raw, states, record = _one_token(call, mixed[:, 0], token, states)
        else:
            chunks = as_short_chunks(call, mixed, token)
            states, raw = advance(chunks, states.mT, None).mT, chunks.o[:, 0]
        call.o[token] = _gated_norm(call, raw, call.z[token])

        rounded = states.to(call.state.dtype)
        if call.draft_records is not None and t > 0:
            call.draft_records[rows[:, 0], t - 1] = torch.cat(record, dim=1)
        else:
            stored = _is_live(call, rows[:, t])
            call.state[rows[stored, t]] = rounded[stored]
        history, states = window[:, 1:], rounded.float()
        call.conv_state.mT[rows[:, 0], t : t + HISTORY] = history.to(call.conv_state.dtype)


def _one_token(
    call: Step, mixed: Tensor, token: Tensor, states: Tensor
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The rule's outputs, the new states, and the parts of a record."""
    q, k, v = split_heads(call, mixed)
    q, k = (_by_value_head(call, stages.l2_norm(q)), stages.l2_norm(k))
    decays = stages.log_decay(call.g[token].float(), call.A_log, call.dt_bias).exp()
    held = decays[..., None] * (states @ _by_value_head(call, k)[..., None])[..., 0]
    writes = call.beta[token, :, None].float().sigmoid() * (v - held)
    states = _update(call, states, k, writes, decays)
    raw = sizes_of(call).scale * (states @ q[..., None])[..., 0]
    return raw, states, [k.flatten(1), writes.flatten(1), decays]


def _by_value_head(call: Step, keys: Tensor) -> Tensor:
    return keys.repeat_interleave(call.z.shape[1] // max(keys.shape[1], 1), dim=1)


def _update(call: Step, states: Tensor, k: Tensor, writes: Tensor, decays: Tensor) -> Tensor:
    outer = writes[..., None] * _by_value_head(call, k)[..., None, :]
    return decays[..., None, None] * states + outer


def _replay(call: Step, states: Tensor, records: Tensor) -> Tensor:
    sizes = sizes_of(call)
    k, writes, decays = records.split(sizes.record_parts, dim=1)
    k, writes = k.unflatten(1, (sizes.heads, sizes.key_dim)), writes.unflatten(1, call.z.shape[1:])
    return _update(call, states, k, writes, decays).to(call.state.dtype).float()


def prefill(call: Prefill, advance: Advance) -> None:
    route = _route(call)
    mixed = _convolve_sequences(call, route)
    if call.o.numel() == 0:
        return
    raw = torch.empty_like(call.o, dtype=torch.float32, memory_format=torch.contiguous_format)
    _apply_rule(as_chunk(call, mixed, raw, route.homes), route, advance)
    o = _gated_norm(call, raw, call.z)
    call.o.zero_()
    for first, length, home in zip(*(x.tolist() for x in route[:3]), strict=True):
        if home >= 0:
            call.o[first : first + length] = o[first : first + length]


class _Route(NamedTuple):
    """Where each sequence of a prefill lies, and what it reads and writes. All are [N]."""

    first: Tensor
    lengths: Tensor
    homes: Tensor  # -1 if it is padding or empty
    resumes: Tensor
    offsets: Tensor  # 0 for no checkpoint
    checkpoints: Tensor


def _route(call: Prefill) -> _Route:
    bounds, homes = call.cu_seqlens.long().clamp(0, len(call.qkv)), call.state_indices.long()
    lengths = bounds.diff()
    live = _is_live(call, homes) & (lengths > 0)
    resumes = live if call.has_initial_state is None else live & call.has_initial_state
    offsets = checkpoints = torch.zeros_like(homes)
    if call.checkpoint_offsets is not None and call.checkpoint_indices is not None:
        offsets, checkpoints = call.checkpoint_offsets.long(), call.checkpoint_indices.long()
        saves = live & _is_live(call, checkpoints) & is_checkpoint(offsets, lengths)
        offsets = offsets.where(saves, 0)
    return _Route(bounds[:-1], lengths, homes.where(live, -1), resumes, offsets, checkpoints)


def _convolve_sequences(call: Prefill, route: _Route) -> Tensor:
    """Returns the rule's inputs as fp32 [T, C], and writes `conv_state`."""
    mixed = call.qkv.new_zeros(call.qkv.shape, dtype=torch.float32)
    histories = call.conv_state.mT[:, :HISTORY]
    for first, length, home, resumes, offset, checkpoint in zip(
        *(x.tolist() for x in route), strict=True
    ):
        if home < 0:
            continue
        window = F.pad(call.qkv[first : first + length].float(), (0, 0, HISTORY, 0))
        if resumes:
            window[:HISTORY] = histories[home]
        mixed[first : first + length] = _convolve(call, window)
        histories[home] = window[length:]
        if offset:
            histories[checkpoint] = window[offset : offset + HISTORY]
    return mixed


def _apply_rule(call: Chunk, route: _Route, advance: Advance) -> None:
    """A checkpoint is the state that one of its sequence's chunks starts from, or the last."""
    assert call.pool is not None
    rows = pool.key_first(call, call.pool)
    starts = pool.read(call._replace(state_indices=route.homes.where(route.resumes, -1)))
    saves, at_end = route.offsets > 0, route.offsets == route.lengths

    def save(window: windows.Window, states: Tensor) -> None:
        chunks = window.chunk_offsets[:-1] + route.offsets // CHUNK - window.first_chunk
        here = saves & ~at_end & (chunks >= 0) & (chunks < len(states))
        rows[route.checkpoints[here]] = states[chunks[here]].to(rows.dtype)

    ends = advance(call, starts, save)
    pool.write(call, ends)
    rows[route.checkpoints[saves & at_end]] = ends[saves & at_end].to(rows.dtype)


def _live_drafts(call: Step) -> list[Tensor]:
    """The first token, length, accepted count, source row and rows of each sequence with work."""
    rows, tokens = call.draft_indices.long(), len(call.qkv)
    if call.cu_seqlens is None:
        bounds = torch.arange(tokens + 1, device=rows.device)
    else:
        bounds = call.cu_seqlens.long().clamp(0, tokens)
    lengths, drafts = bounds.diff().clamp(min=0), call.drafts
    given = call.num_accepted_tokens
    accepted = torch.ones_like(lengths) if given is None else given.long()
    sources = rows.gather(1, accepted.clamp(1, rows.shape[1])[:, None] - 1)[:, 0]
    live = _is_live(call, rows[:, 0]) & _is_live(call, sources)
    live &= (accepted >= 1) & (accepted <= drafts) & (lengths <= drafts)
    live &= (lengths > 0) | (accepted > 1) & (call.draft_records is not None)
    return [x[live] for x in (bounds[:-1], lengths, accepted, sources, rows)]


def _is_live(call: Step | Prefill, indices: Tensor) -> Tensor:
    return (indices >= 0) & (indices < sizes_of(call).rows) & (indices != call.null_index)


def _convolve(call: Step | Prefill, window: Tensor) -> Tensor:
    """The convolution and SiLU of fp32 raw inputs [..., 3 + tokens, C], for those tokens."""
    tokens, weight = window.shape[-2] - HISTORY, call.conv_weight.float()
    mixed = window[..., :tokens, :] * weight[:, 0]
    for tap in range(1, TAPS):
        mixed.addcmul_(window[..., tap : tap + tokens, :], weight[:, tap])
    return F.silu(mixed if call.conv_bias is None else mixed + call.conv_bias)


def _gated_norm(call: Step | Prefill, o: Tensor, z: Tensor) -> Tensor:
    activation = F.silu if call.gate_activation == "silu" else torch.sigmoid
    normed = o * (o.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    return (normed * call.norm_weight * activation(z.float())).to(z.dtype)
