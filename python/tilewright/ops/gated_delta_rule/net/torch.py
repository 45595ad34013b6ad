"""The delta net in PyTorch, in fp32, for any device. It reads back which sequences are live."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime.backend import serves_every_call
from tilewright.ops.gated_delta_rule import stages
from tilewright.ops.gated_delta_rule.net.calls import HISTORY, TAPS, Step, sizes_of


@serves_every_call
def gated_delta_step(call: Step) -> None:
    """Each round takes one more token of the sequences that still have one."""
    sizes = sizes_of(call)
    call.o.zero_()
    first, lengths, accepted, rows = _live_drafts(call)
    if not len(first):
        return
    homes, columns = rows[:, 0], torch.arange(HISTORY, device=rows.device)
    history = call.conv_state.mT[homes[:, None], accepted[:, None] - 1 + columns].float()
    states = call.state[rows.gather(1, accepted[:, None] - 1)[:, 0]].float()
    call.conv_state.mT[homes, : HISTORY - 1] = history[:, 1:].to(call.conv_state.dtype)
    for t in range(int(lengths.max())):
        going = lengths > t
        first, lengths, rows, history, states = (
            x[going] for x in (first, lengths, rows, history, states)
        )
        token = first + t
        window = torch.cat([history, call.qkv[token, None].float()], dim=1)
        q, k, v = _split(call, _convolve(call, window)[:, 0])
        group = sizes.value_heads // max(sizes.heads, 1)
        q, k = (stages.l2_norm(x).repeat_interleave(group, dim=1) for x in (q, k))
        g = stages.log_decay(call.g[token].float(), call.A_log, call.dt_bias)
        o = stages.one_token(q, k, v, g, call.beta[token].float().sigmoid(), states.mT)
        call.o[token] = _gated_norm(call, sizes.scale * o, call.z[token])

        rounded, stored = states.to(call.state.dtype), _is_live(call, rows[:, t])
        call.state[rows[stored, t]] = rounded[stored]
        call.conv_state[rows[:, 0], :, HISTORY - 1 + t] = window[:, -1].to(call.conv_state.dtype)
        history, states = window[:, 1:], rounded.float()


def _live_drafts(call: Step) -> list[Tensor]:
    """The first token, length, accepted count and rows of each sequence that has work to do."""
    rows, tokens = call.draft_indices.long(), len(call.qkv)
    if call.cu_seqlens is None:
        bounds = torch.arange(tokens + 1, device=rows.device)
    else:
        bounds = call.cu_seqlens.long().clamp(0, tokens)
    lengths, drafts = bounds.diff(), rows.shape[1]
    given = call.num_accepted_tokens
    accepted = torch.ones_like(lengths) if given is None else given.long()
    sources = rows.gather(1, accepted.clamp(1, drafts)[:, None] - 1)[:, 0]
    live = _is_live(call, rows[:, 0]) & _is_live(call, sources)
    live &= (accepted >= 1) & (accepted <= drafts) & (lengths >= 1) & (lengths <= drafts)
    return [x[live] for x in (bounds[:-1], lengths, accepted, rows)]


def _is_live(call: Step, indices: Tensor) -> Tensor:
    return (indices >= 0) & (indices < sizes_of(call).rows) & (indices != call.null_index)


def _convolve(call: Step, window: Tensor) -> Tensor:
    """The convolution and SiLU of fp32 raw inputs [..., 3 + tokens, C], for those tokens."""
    tokens, weight = window.shape[-2] - HISTORY, call.conv_weight.float()
    mixed = window[..., :tokens, :] * weight[:, 0]
    for tap in range(1, TAPS):
        mixed.addcmul_(window[..., tap : tap + tokens, :], weight[:, tap])
    return F.silu(mixed if call.conv_bias is None else mixed + call.conv_bias)


def _gated_norm(call: Step, o: Tensor, z: Tensor) -> Tensor:
    activation = F.silu if call.gate_activation == "silu" else torch.sigmoid
    normed = o * (o.square().mean(-1, keepdim=True) + call.eps).rsqrt()
    return (normed * call.norm_weight * activation(z.float())).to(z.dtype)


def _split(call: Step, mixed: Tensor) -> list[Tensor]:
    """Views of [..., C] as the heads of q, k and v."""
    sizes = sizes_of(call)
    shapes = [(sizes.heads, sizes.key_dim)] * 2 + [(sizes.value_heads, sizes.value_dim)]
    parts = mixed.split([heads * size for heads, size in shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
