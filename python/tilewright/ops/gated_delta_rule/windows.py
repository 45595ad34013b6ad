"""A prefill in PyTorch up to the state pass, a window of chunks at a time.

The torch and Ascend back ends each finish it in their own way. Nothing here reads back.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.gated_delta_rule import pool, stages
from tilewright.ops.gated_delta_rule.calls import Chunk, Recurrent
from tilewright.ops.gated_delta_rule.tables import CHUNK, cut

# Chunks times heads that go through the stages together: on a CPU, few enough to stay in its cache.
_WINDOW_ON_CPU, _WINDOW_ELSEWHERE = 64, 2048


class Window(NamedTuple):
    """Consecutive chunks, as fp32 [C, HV, 64, ...]. Those of padding hold zeros."""

    q: Tensor
    k: Tensor
    w: Tensor
    u: Tensor
    decays: stages.Decays

    owners: Tensor
    """[C]: each chunk's sequence, or N for padding."""

    first_chunk: int
    chunk_offsets: Tensor
    """int32 [N + 1]: the chunks of the whole call that come before each sequence."""


Watch = Callable[[Window, Tensor], None]
"""Is shown each window, with the states [C, HV, K, V] that its chunks start from."""


def write_outputs(call: Chunk, finish: Callable[[Window], Tensor]) -> None:
    """`finish` takes the windows in order, and returns their outputs [C, HV, 64, V]."""

    def run(rows: list[Tensor], owners: Tensor, first_chunk: int, offsets: Tensor) -> Tensor:
        q, k, v, g, beta = rows
        decays = stages.gate_sums(g)
        inverse = stages.solve(stages.scaled_kkt(k, beta, decays))
        w, u = stages.w_and_u(inverse, k, v, beta, decays)
        return finish(Window(q, k, w, u, decays, owners, first_chunk, offsets))

    walk(call, partial(activate, call), run)


def walk(
    call: Chunk,
    activation: Callable[..., Iterable[Tensor]],
    run: Callable[[list[Tensor], Tensor, int, Tensor], Tensor],
) -> None:
    """Writes the outputs that `run` returns for each window, in order.

    It gets what `activation` makes of q, k, v, g and beta, as [C, HV, 64, ...] with zeros where no
    token is present, and then the last three fields of a `Window`.
    """
    offsets, owners, tokens, present = _chunks(call)
    batches, length, heads, value_dim = call.v.shape
    o = call.o.new_zeros(batches * length + 1, heads, value_dim)  # padding goes to the spare row
    window = max(1, (_WINDOW_ON_CPU if o.is_cpu else _WINDOW_ELSEWHERE) // heads)
    for start in range(0, len(owners), window):
        part = slice(start, start + window)
        places = tokens[part] // length, tokens[part] % length
        rows = [_by_head(x, present[part]) for x in activation(*(x[places] for x in call[:5]))]
        outputs = run(rows, owners[part], start, offsets)
        o[tokens[part].where(present[part], len(o) - 1)] = outputs.transpose(1, 2).to(o.dtype)
    call.o.copy_(o[:-1].view(call.o.shape))


def _chunks(call: Chunk) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The chunk offsets; each chunk's sequence, tokens among all B * T, and which are present."""
    (batch, length), device = call.q.shape[:2], call.q.device
    if call.cu_seqlens is None:
        bounds = torch.arange(batch + 1, device=device) * length
    else:
        bounds = call.cu_seqlens.long().clamp(0, length)
    offsets, indices = call.chunk_offsets, call.chunk_indices
    if offsets is None or indices is None:
        offsets, indices = cut(bounds, batch * length)
    owners, places = indices.long().unbind(1)
    owners = owners.where(owners < call.sequences, -1)
    real = F.pad(pool.live(call), (0, 1))[owners]
    tokens = (bounds[owners] + CHUNK * places)[:, None] + torch.arange(CHUNK, device=device)
    present = real[:, None] & (tokens < bounds[owners + 1, None])
    return offsets, owners.where(real, call.sequences), tokens.where(present, 0), present


def _by_head(rows: Tensor, present: Tensor) -> Tensor:
    mask = present.view(*present.shape, *[1] * (rows.dim() - 2))
    return rows.where(mask, 0).transpose(1, 2).contiguous()


def activate(call: Chunk | Recurrent, *inputs: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, g and beta in fp32, as the rule takes them, with q and k for each value head."""
    q, k, v, g, beta = (x.float().contiguous() for x in inputs)
    if call.use_qk_l2norm_in_kernel:
        q, k = stages.l2_norm(q), stages.l2_norm(k)
    if call.A_log is not None and call.dt_bias is not None:
        g = stages.log_decay(g, call.A_log, call.dt_bias)
    if call.use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid()
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    return q, k, v, g, beta
