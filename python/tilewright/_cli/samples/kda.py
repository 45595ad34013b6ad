"""The linear attention heads of Kimi K3 on one of 8 GPUs, from raw gates to a batch of states."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright._cli.samples import Maker, Sample
from tilewright.ops.gated_delta_rule.kda import api

_HEADS, _HEAD_DIM, _LOWER_BOUND = 12, 128, -5.0


def _sample(device: torch.device, *, small: bool, decode: bool) -> Sample:
    sequences = 2 if small else 64 if decode else 4
    length = 1 if decode else 16 if small else 1024
    normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
    q, k, v, g = normal(4, sequences, length, _HEADS, _HEAD_DIM)
    beta, o = normal(sequences, length, _HEADS).sigmoid(), torch.zeros_like(v)
    a_log, dt_bias = 0.3 * normal(_HEADS).float(), normal(_HEADS, _HEAD_DIM).float() - 5
    pool = 0.1 * normal(sequences, _HEADS, _HEAD_DIM, _HEAD_DIM).float()

    decay = (_LOWER_BOUND * (a_log.exp()[:, None] * (g + dt_bias)).sigmoid()).exp()
    queries, keys = (F.normalize(x.float(), dim=-1)[..., None, :] for x in (q, k))
    states, outputs = pool.clone(), []
    for t in range(length):
        states *= decay[:, t, :, :, None]
        error = v[:, t, :, None] - keys[:, t] @ states
        states.addcmul_(keys[:, t].mT, beta[:, t, :, None, None] * error)
        outputs.append((queries[:, t] @ states)[:, :, 0] * _HEAD_DIM**-0.5)

    options: dict[str, Any] = {
        "state" if decode else "initial_state": pool,
        "state_indices": torch.arange(sequences, device=device),
        "A_log": a_log,
        "dt_bias": dt_bias.flatten(),
        "lower_bound": _LOWER_BOUND,
        "use_qk_l2norm_in_kernel": True,
        "out": o,
    }
    call = partial(api.recurrent_kda if decode else api.chunk_kda, q, k, v, g, beta, **options)
    shapes = f"Kimi K3, {sequences} x {length} tokens, {_HEADS} heads of 128"
    op, expected = api.RECURRENT if decode else api.CHUNK, [torch.stack(outputs, dim=1), states]
    return Sample(op, shapes, call, [o, pool], expected, tolerance=1e-2)


def _prefill(device: torch.device, *, small: bool) -> Sample:
    return _sample(device, small=small, decode=False)


def _decode(device: torch.device, *, small: bool) -> Sample:
    return _sample(device, small=small, decode=True)


MAKERS: list[Maker] = [_prefill, _decode]
