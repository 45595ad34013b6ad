"""The delta rule in PyTorch, in fp32, for any device. It reads nothing back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._runtime.backend import Launch, do_nothing
from tilewright.gated_delta_rule import _states
from tilewright.gated_delta_rule import _torch_stages as stages
from tilewright.gated_delta_rule._calls import L2_NORM_EPS, Chunk, Recurrent
from tilewright.gated_delta_rule._tables import CHUNK, cut

# Chunks times heads that go through the stages together: on a CPU, few enough to stay in its cache.
_WINDOW_ON_CPU, _WINDOW_ELSEWHERE = 64, 2048


def chunk_gated_delta_rule(call: Chunk) -> Launch[Chunk]:
    if 0 in call.v.shape[2:]:
        return do_nothing
    return torch.autocast(call.q.device.type, enabled=False)(_prefill)


def recurrent_gated_delta_rule(call: Recurrent) -> Launch[Recurrent]:
    if call.o.numel() == 0:
        return do_nothing
    return torch.autocast(call.q.device.type, enabled=False)(_decode)


def _prefill(call: Chunk) -> None:
    """Padding goes to one spare row after the states, and to one after the outputs."""
    owners, tokens, present = _chunks(call)
    count, (heads, value_dim) = call.q.shape[:2].numel(), call.v.shape[2:]
    running = F.pad(_states.read(call), (0, 0) * 3 + (0, 1))
    o = call.o.new_zeros(count + 1, heads, value_dim)
    window = max(1, (_WINDOW_ON_CPU if o.is_cpu else _WINDOW_ELSEWHERE) // heads)
    for start in range(0, len(owners), window):
        part = slice(start, start + window)
        q, k, v, g, beta = _gather(call, tokens[part], present[part])
        decays = stages.gate_sums(g)
        inverse = stages.solve(stages.scaled_kkt(k, beta, decays))
        w, u = stages.w_and_u(inverse, k, v, beta, decays)
        states, new_values = stages.state_pass(k, w, u, decays, owners[part], running)
        outputs = call.scale * stages.output(q, k, new_values, states, decays)
        o[tokens[part].where(present[part], count)] = outputs.transpose(1, 2).to(o.dtype)
    call.o.copy_(o[:-1].view(call.o.shape))
    _states.write(call, running[:-1])


def _decode(call: Recurrent) -> None:
    q, k, v, g, beta = _activate(call, *call[:5])
    states, o = _states.read(call), torch.empty_like(v)
    for t in range(v.shape[1]):
        key = k[:, t, :, None]
        states *= g[:, t, :, None, None].exp()
        states.addcmul_(key.mT, beta[:, t, :, None, None] * (v[:, t, :, None] - key @ states))
        o[:, t, :, None] = call.scale * (q[:, t, :, None] @ states)
    call.o.copy_(o.where(_states.live(call)[:, None, None, None], 0))
    _states.write(call, states)


def _chunks(call: Chunk) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk's sequence [C], its tokens among all B * T [C, 64], and which are present."""
    (batch, length), device = call.q.shape[:2], call.q.device
    if call.cu_seqlens is None:
        bounds = torch.arange(batch + 1, device=device) * length
    else:
        bounds = call.cu_seqlens.long().clamp(0, length)
    indices = cut(bounds, batch * length)[1] if call.chunk_indices is None else call.chunk_indices
    owners, places = indices.long().unbind(1)
    real = F.pad(_states.live(call), (0, 1))[owners]
    tokens = (bounds[owners] + CHUNK * places)[:, None] + torch.arange(CHUNK, device=device)
    present = real[:, None] & (tokens < bounds[owners + 1, None])
    return owners.where(real, call.sequences), tokens.where(present, 0), present


def _gather(call: Chunk, tokens: Tensor, present: Tensor) -> list[Tensor]:
    """Activated q, k, v, g and beta as [C, HV, 64, ...], with zeros where no token is present."""
    length = call.q.shape[1]
    rows = _activate(call, *(x[tokens // length, tokens % length] for x in call[:5]))
    masks = [present[..., None, None]] * 3 + [present[..., None]] * 2
    pairs = zip(rows, masks, strict=True)
    return [x.where(mask, 0).transpose(1, 2).contiguous() for x, mask in pairs]


def _activate(call: Chunk | Recurrent, *inputs: Tensor) -> tuple[Tensor, ...]:
    """q, k, v, g and beta in fp32, as the rule takes them, with q and k for each value head."""
    q, k, v, g, beta = (x.float().contiguous() for x in inputs)
    if call.use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (q, k))
    if call.A_log is not None and call.dt_bias is not None:
        g = -call.A_log.float().exp() * F.softplus(g + call.dt_bias.float())
    if call.use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid()
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
    return q, k, v, g, beta
