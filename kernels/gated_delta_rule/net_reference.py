"""What the gated delta net must compute, in fp64, a sequence at a time. Nothing works in place.

Each op returns the outputs before their rounding, then both pools as they should be afterwards.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.gated_delta_rule import reference


class Result(NamedTuple):
    o: Tensor
    conv_state: Tensor
    state: Tensor


@dataclass
class Layer:
    """The arguments that both ops have."""

    qkv: Tensor
    z: Tensor
    g: Tensor
    beta: Tensor
    conv_weight: Tensor
    A_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    state: Tensor
    conv_bias: Tensor | None = None
    eps: float = 1e-6
    gate_activation: str = "silu"
    null_index: int = -1
    dtype: torch.dtype = torch.float64

    def untouched(self) -> Result:
        o = torch.zeros_like(self.z, dtype=self.dtype)
        return Result(o, self.conv_state.clone(), self.state.to(self.dtype, copy=True))

    def has_row(self, index: int) -> bool:
        return index != self.null_index and 0 <= index < min(len(self.state), len(self.conv_state))

    def spans(self, cu_seqlens: Tensor | None) -> list[range]:
        tokens = len(self.qkv)
        bounds = range(tokens + 1) if cu_seqlens is None else cu_seqlens.clamp(0, tokens).tolist()
        return [range(*pair) for pair in pairwise(bounds)]

    def advance(self, span: range, history: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The outputs of these tokens, then the last three inputs [C, 3] and state [HV, V, K]."""
        tokens, (heads, value_dim, key_dim) = slice(span.start, span.stop), state.shape
        inputs = torch.cat([history.to(self.dtype), self.qkv[tokens].T.to(self.dtype)], dim=1)
        mixed = torch.einsum("ctw,cw->tc", inputs.unfold(1, 4, 1), self.conv_weight.to(self.dtype))
        mixed = F.silu(mixed if self.conv_bias is None else mixed + self.conv_bias)
        key_channels = mixed.shape[1] - heads * value_dim
        key_heads = key_channels // (2 * key_dim) if key_dim else 1
        q, k = mixed[None, :, :key_channels].unflatten(2, (2, key_heads, key_dim)).unbind(2)
        v = mixed[None, :, key_channels:].unflatten(2, (heads, value_dim))
        o, states = reference.gated_delta_rule(
            *(q, k, v, self.g[None, tokens], self.beta[None, tokens], state[None]),
            state_v_first=True,
            use_qk_l2norm_in_kernel=True,
            A_log=self.A_log,
            dt_bias=self.dt_bias,
            use_beta_sigmoid_in_kernel=True,
            rule=reference.token_by_token if len(span) == 1 else reference.chunk_by_chunk,
            dtype=self.dtype,
        )
        z = self.z[tokens].to(self.dtype)
        gate = z.sigmoid() * (z if self.gate_activation == "silu" else 1)
        rms = (o[0].square().mean(-1, keepdim=True) + self.eps).sqrt()
        return o[0] / rms * self.norm_weight * gate, inputs[:, -3:], states[0]

    def replay(self, record: Tensor, state: Tensor) -> Tensor:
        heads, value_dim, key_dim = state.shape
        parts = [len(record) - heads * (value_dim + 1), heads * value_dim, heads]
        k, writes, decays = record.to(self.dtype).split(parts)
        outer = k.view(-1, 1, 1, key_dim) * writes.view(len(k) // key_dim, -1, value_dim, 1)
        return (decays[:, None, None] * state + outer.flatten(0, 1)).to(state.dtype)


def gated_delta_step(
    state_indices: Tensor,
    cu_seqlens: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    draft_records: Tensor | None = None,
    **arguments: Any,
) -> Result:
    """Of `draft_records`, this says only what reading them does."""
    layer = Layer(**arguments)
    result = layer.untouched()
    for n, span in enumerate(layer.spans(cu_seqlens)):
        rows = state_indices[n].reshape(-1).tolist()
        accepted = 1 if num_accepted_tokens is None else int(num_accepted_tokens[n])
        if draft_records is not None:
            rows = [rows[0] if rows[0] < len(draft_records) else -1] + [-1] * draft_records.shape[1]
        if not (1 <= accepted <= len(rows) and len(span) <= len(rows)):
            continue
        source = rows[accepted - 1 if draft_records is None else 0]
        if not (layer.has_row(rows[0]) and layer.has_row(source)):
            continue
        history = layer.conv_state[rows[0], :, accepted - 1 : accepted + 2]
        state = layer.state[source]
        if draft_records is not None:
            for record in draft_records[source, : accepted - 1]:
                state = layer.replay(record, state)
            result.conv_state[source, :, :3], result.state[source] = history, state
        for t, token in enumerate(span):
            result.o[token], history, state = layer.advance(span[t : t + 1], history, state)
            result.conv_state[rows[0], :, t : t + 3] = history
            if layer.has_row(rows[t]):
                result.state[rows[t]] = state
            state = state.to(layer.state.dtype)
    return result


def gated_delta_prefill(
    state_indices: Tensor,
    cu_seqlens: Tensor,
    has_initial_state: Tensor | None = None,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    **arguments: Any,
) -> Result:
    layer = Layer(**arguments)
    result = layer.untouched()
    for n, span in enumerate(layer.spans(cu_seqlens)):
        home = int(state_indices[n])
        if not (span and layer.has_row(home)):
            continue
        start = [layer.conv_state[home, :, :3], layer.state[home]]
        if has_initial_state is not None and not has_initial_state[n]:
            start = [torch.zeros_like(x) for x in start]
        ends = {home: len(span)}
        if checkpoint_offsets is not None and checkpoint_indices is not None:
            row, offset = int(checkpoint_indices[n]), int(checkpoint_offsets[n])
            if layer.has_row(row) and offset in range(64, len(span) + 1, 64):
                ends = {row: offset} | ends
        for row, end in ends.items():
            o, result.conv_state[row, :, :3], result.state[row] = layer.advance(span[:end], *start)
        result.o[span.start : span.stop] = o
    return result
