"""What one rank does, on top of any back end's prefill.

It finds the map of its share of each sequence, one all-gather passes the maps round, and chaining
them gives the state that enters each share. To fill its GPU, a rank cuts its shares into pieces,
whose maps serve twice: composed, they are the share's, and chained, they give each piece's state.
"""

import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime import modes
from tilewright._runtime.binding import count_sms
from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import Op
from tilewright.ops.gated_delta_rule import pool, validate
from tilewright.ops.gated_delta_rule.calls import Chunk
from tilewright.ops.gated_delta_rule.parallel.calls import Chain, Ops
from tilewright.ops.gated_delta_rule.tables import CHUNK

_STEP_TOKENS = 128  # those that take as long to run as one more piece does to chain


def run(
    prefill: Op[Chunk], ops: Ops, call: Chunk, group: "dist.ProcessGroup", backend: str | None
) -> None:
    check = Checker(prefill.name)
    if not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        check.wrong_type("group", "a process group that holds this rank", type(group).__name__)
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    if ranks == 1:
        prefill(call, backend)
        return
    check.backend(backend)
    validate.chunk(check, call)
    if modes.check_indices:
        validate.chunk_indices(check, call)

    count, (heads, value_dim), key_dim = count_pieces(call), call.v.shape[2:], call.q.shape[3]
    pieces = _cut(call, count)
    call = _unplanned(call)  # no graph replays this, so the plan makes no sequence padding
    maps = call.v.new_empty(
        call.sequences, count, heads, value_dim + key_dim, key_dim, dtype=torch.float32
    )
    ops.maps(pieces._replace(final_state=maps.flatten(0, 1)), backend)
    own = chain(ops, maps[:, 1:], maps[:, 0], backend)[:, -1] if count > 1 else maps[:, 0]
    shares = own.new_empty(ranks, *own.shape)
    dist.all_gather(list(shares), own.contiguous(), group=group)

    initial = pool.read(call, v_first=True)
    after = chain(ops, shares.transpose(0, 1), initial, backend)
    starts = incoming = (after[:, rank - 1] if rank else initial)[:, None]
    if count > 1:
        starts = F.pad(incoming, (0, 0, 0, 0, 0, 0, 0, count - 1))
        chain(ops, maps[:, :-1], starts[:, 0], backend, out=starts[:, 1:])
    pool.write(call, after[:, -1].mT)
    ops.outputs(_starting_from(starts, pieces, call), backend)


def chain(
    ops: Ops, maps: Tensor, start: Tensor, backend: str | None, out: Tensor | None = None
) -> Tensor:
    """Returns the `states` of a `Chain`."""
    if out is None:
        out = start.new_empty(*maps.shape[:2], *start.shape[1:])
    ops.chain(Chain(maps, start, out), backend if backend in (None, "cuda") else "torch")
    return out


def count_pieces(call: Chunk) -> int:
    """For each share. A pair of SMs runs one head of a piece."""
    (batch, tokens), units = call.v.shape[:2], call.sequences * call.v.shape[2]
    if not (call.q.is_cuda and units and batch == 1):
        return 1
    most = math.isqrt(tokens // call.sequences // _STEP_TOKENS)
    return max(min(count_sms(call.q.device) // 2 // units, most), 1)


def _cut(call: Chunk, count: int) -> Chunk:
    """A call with no states, whose sequences are the pieces."""
    call = call._replace(
        state_v_first=True, state_indices=None, initial_state=None, pool=None, final_state=None
    )
    if count == 1:
        return call
    tokens, device = call.q.shape[1], call.q.device
    if call.cu_seqlens is None:
        length = -(-tokens // (count * CHUNK)) * CHUNK
        bounds = torch.arange(0, (count + 1) * length, length, device=device)
    else:
        shares = call.cu_seqlens.clamp(0, tokens)
        chunks = shares.diff()[:, None] * torch.arange(count, device=device) // (count * CHUNK)
        bounds = torch.cat([shares[:-1, None].add(chunks, alpha=CHUNK).flatten(), shares[-1:]])
    return _unplanned(call)._replace(cu_seqlens=bounds)


def _unplanned(call: Chunk) -> Chunk:
    return call._replace(order=None, chunk_offsets=None, chunk_indices=None, sequence_count=None)


def _starting_from(starts: Tensor, pieces: Chunk, call: Chunk) -> Chunk:
    """Only a pool has padding, so `starts` becomes one where the call may have any."""
    states = starts.flatten(0, 1)
    if call.state_indices is None:
        return pieces._replace(initial_state=states)
    rows = torch.arange(len(states), device=states.device).view(starts.shape[:2])
    rows = rows.where(pool.live(call)[:, None], -1).flatten()
    return pieces._replace(pool=states, state_indices=rows, null_index=-1)
