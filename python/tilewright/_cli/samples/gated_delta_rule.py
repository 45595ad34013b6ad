"""The linear attention heads of Qwen3-Next, from raw gates to a pool of states."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.gated_delta_rule import api
from tilewright.ops.gated_delta_rule.net import api as net
from tilewright.ops.gated_delta_rule.plan import GatedDeltaPlan

_HEADS, _VALUE_HEADS, _HEAD_DIM = 16, 32, 128


class _Layer:
    """Inputs for sequences of one length, and the output and pool that they should give."""

    def __init__(self, device: torch.device, sequences: int, length: int) -> None:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        heads = [_HEADS, _HEADS, _VALUE_HEADS]
        self.shapes = _shapes(sequences, length)
        q, k, v = normal(sequences, length, sum(heads), _HEAD_DIM).split(heads, dim=2)
        g, beta = normal(2, sequences, length, _VALUE_HEADS)
        a_log, dt_bias = normal(2, _VALUE_HEADS).float() - 2
        self.tokens = (q, k, v, g, beta)
        self.o = v.new_zeros(v.shape)
        self.pool = 0.1 * normal(sequences, _VALUE_HEADS, _HEAD_DIM, _HEAD_DIM).float()
        self.options = {
            "state_indices": torch.arange(sequences, device=device).flip(0),
            "A_log": a_log,
            "dt_bias": dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }
        states = self.pool.flip(0)
        o = _rule(q, k, v, g, beta, a_log, dt_bias, states)
        self.expected = [o, states.flip(0)]


class _Net:
    """The same for the whole net, from its input projections to its gated norm."""

    def __init__(self, device: torch.device, sequences: int, length: int) -> None:
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        heads = [_HEADS, _HEADS, _VALUE_HEADS]
        channels = sum(heads) * _HEAD_DIM
        self.shapes = _shapes(sequences, length)
        qkv, history = normal(sequences, length, channels), normal(sequences, 3, channels)
        z = normal(sequences, length, _VALUE_HEADS, _HEAD_DIM)
        g, beta = normal(2, sequences, length, _VALUE_HEADS)
        taps, weight = normal(channels, 4) / 2, normal(_HEAD_DIM)
        a_log, dt_bias = normal(2, _VALUE_HEADS).float() - 2
        pool = 0.1 * normal(sequences, _VALUE_HEADS, _HEAD_DIM, _HEAD_DIM).float()
        rows = torch.arange(sequences, device=device)
        tokens = (x.flatten(0, 1) for x in (qkv, z, g, beta))
        self.arguments = (*tokens, taps, a_log, dt_bias, weight, history.mT, pool, rows)
        self.out = z.new_zeros(z.flatten(0, 1).shape)
        self.outputs = [self.out, history, pool]

        window, states = torch.cat([history, qkv], dim=1).float(), pool.clone()
        mixed = F.silu((window.unfold(1, 4, 1) * taps).sum(-1))
        q, k, v = mixed.unflatten(2, (-1, _HEAD_DIM)).split(heads, dim=2)
        o = _rule(q, k, v, g, beta, a_log, dt_bias, states.mT)
        o = F.rms_norm(o, [_HEAD_DIM], weight.float(), 1e-6) * F.silu(z.float())
        self.expected = [o.flatten(0, 1), window[:, -3:], states]


def _shapes(sequences: int, length: int) -> str:
    return f"Qwen3-Next, {sequences} x {length} tokens, {_VALUE_HEADS} heads of 128"


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x.float(), dim=-1).repeat_interleave(_VALUE_HEADS // _HEADS, dim=2)


def _rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    states: Tensor,
) -> Tensor:
    """Token by token from raw inputs, updating `states` in place."""
    q, k, v, beta = _unit(q), _unit(k), v.float(), beta.float().sigmoid()
    decay = (-a_log.exp() * F.softplus(g.float() + dt_bias)).exp()
    outputs = []
    for t in range(v.shape[1]):
        key = k[:, t, :, None]
        states *= decay[:, t, :, None, None]
        states.addcmul_(key.mT, beta[:, t, :, None, None] * (v[:, t, :, None] - key @ states))
        outputs.append((q[:, t, :, None] @ states)[:, :, 0])
    return torch.stack(outputs, dim=1) * _HEAD_DIM**-0.5


def _prefill(device: torch.device, *, small: bool) -> Sample:
    sequences, length = (2, 16) if small else (4, 1024)
    layer = _Layer(device, sequences, length)
    *tokens, out = (x.flatten(0, 1)[None] for x in (*layer.tokens, layer.o))
    plan = GatedDeltaPlan.build([n * length for n in range(sequences + 1)], device)
    arguments = {"initial_state": layer.pool, "plan": plan, "out": out, **layer.options}
    call = partial(api.chunk_gated_delta_rule, *tokens, **arguments)
    outputs = [layer.o, layer.pool]
    return Sample(api.CHUNK, layer.shapes, call, outputs, layer.expected, tolerance=1e-2)


def _decode(device: torch.device, *, small: bool) -> Sample:
    layer = _Layer(device, 2 if small else 64, 1)
    arguments = {"state": layer.pool, "out": layer.o, **layer.options}
    call = partial(api.recurrent_gated_delta_rule, *layer.tokens, **arguments)
    return Sample(api.RECURRENT, layer.shapes, call, [layer.o, layer.pool], layer.expected)


def _net_prefill(device: torch.device, *, small: bool) -> Sample:
    sequences, length = (2, 4) if small else (4, 1024)
    layer = _Net(device, sequences, length)
    plan = GatedDeltaPlan.build([n * length for n in range(sequences + 1)], device)
    call = partial(net.gated_delta_prefill, *layer.arguments, plan=plan, out=layer.out)
    return Sample(net.PREFILL, layer.shapes, call, layer.outputs, layer.expected, tolerance=1e-2)


def _net_step(device: torch.device, *, small: bool) -> Sample:
    layer = _Net(device, 2 if small else 64, 1)
    call = partial(net.gated_delta_step, *layer.arguments, out=layer.out)
    return Sample(net.STEP, layer.shapes, call, layer.outputs, layer.expected)


MAKERS: list[Maker] = [_prefill, _decode, _net_prefill, _net_step]
