"""A delta net between its projections, on `gated_delta_prefill` and `gated_delta_step`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright import gated_delta_prefill, gated_delta_step
from tilewright.integrations.transformers._delta_memory import HISTORY, Memory
from tilewright.integrations.transformers._packing import convolve_apart
from tilewright.integrations.transformers._sequences import (
    Sequences,
    one_in_each_row,
    rows_of,
    within,
)

TAPS = HISTORY + 1

_Pools = tuple[Tensor, Tensor]  # conv_state and state


class Projections(NamedTuple):
    """The raw inputs of the ops, with [B, T] for their tokens."""

    qkv: Tensor
    z: Tensor
    g: Tensor
    beta: Tensor

    def tokens(self, which: int | slice) -> "Projections":
        return Projections(*(tensor[:, which] for tensor in self))


class Core:
    """Serves one call. Outputs are [B, T, HV V]."""

    def __init__(self, layer: Any, dtype: torch.dtype, backend: str | None) -> None:
        conv, norm = layer.conv1d, layer.norm
        weights = conv.weight.squeeze(1), layer.A_log, layer.dt_bias, norm.weight, conv.bias
        self.weights: list[Any] = [w if w is None else in_dtype_or_fp32(w, dtype) for w in weights]
        self._key_dim = layer.head_k_dim
        self._options: dict[str, Any] = {
            "eps": norm.variance_epsilon,
            "gate_activation": norm.activation,
        }
        self._step_backend = backend
        self._prefill_backend = prefill_backend(backend, dtype)

    def run(self, inputs: Projections, memory: Memory) -> Tensor:
        """Each row is one sequence."""
        qkv = inputs.qkv
        batch, length = qkv.shape[:2]
        if length == 1 and (pools := memory.in_place(qkv.dtype)):
            o = self._step(inputs, 0, pools)
            memory.note_step_in_place()
            return o

        pools = memory.copies(qkv.dtype) if memory.resumes else self._new_pools(inputs, batch)
        steps = 1 if length == 1 and memory.resumes else min(memory.wanted, length)
        outputs, states = [], []
        if first := length - steps:
            prompt = inputs.tokens(slice(first))
            outputs.append(
                self._prefill(prompt, one_in_each_row(prompt.qkv), pools, memory.resumes)
            )
        elif not memory.resumes:
            pools = pools[0].zero_(), pools[1].zero_()
        for token in range(first, length):
            if token:
                states.append(pools[1].clone())
            outputs.append(self._step(inputs, token, pools))
        memory.store(qkv, [*states, pools[1]])
        return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0]

    def run_packed(
        self, inputs: Projections, memory: Memory, bounds: Tensor | None, starts: Tensor | None
    ) -> Tensor:
        """Samples lie within `bounds`, which run on from row to row, or else begin at `starts`."""
        qkv = inputs.qkv
        if bounds is None:
            assert starts is not None
            inputs = self._cleared_at(starts.to(qkv.device), inputs)
        sequences = one_in_each_row(qkv) if bounds is None else within(bounds.to(qkv.device))
        pools = self._new_pools(inputs, len(sequences.rows))
        o = self._prefill(inputs, sequences, pools, resumes=False)
        memory.store(qkv, [pools[1]])
        return o

    def _cleared_at(self, starts: Tensor, inputs: Projections) -> Projections:
        """Samples that cannot be counted can have no state each, so a row is one sequence.

        An infinite gate clears its state. The op's convolution, which would reach into the sample
        before, is left with the identity and its SiLU.
        """
        weight = self.weights[0]
        self.weights[0] = torch.nn.functional.pad(torch.ones_like(weight[:, :1]), (HISTORY, 0))
        g = inputs.g.masked_fill(starts[..., None], torch.inf)
        return inputs._replace(qkv=convolve_apart(inputs.qkv, weight, starts), g=g)

    def _new_pools(self, inputs: Projections, rows: int) -> _Pools:
        qkv, states = inputs.qkv, (rows, *inputs.z.shape[2:], self._key_dim)
        return qkv.new_empty(rows, qkv.shape[2], HISTORY), qkv.new_empty(
            states, dtype=torch.float32
        )

    def _prefill(
        self, inputs: Projections, sequences: Sequences, pools: _Pools, resumes: bool
    ) -> Tensor:
        *weights, bias = self.weights
        o = gated_delta_prefill(
            *(*(tensor.flatten(0, 1) for tensor in inputs), *weights, *pools, sequences.rows),
            plan=sequences.plan,
            cu_seqlens=sequences.bounds,
            has_initial_state=None if resumes else sequences.falses,
            conv_bias=bias,
            backend=self._prefill_backend,
            **self._options,
        )
        return o.view(*inputs.z.shape[:2], -1)

    def _step(self, inputs: Projections, token: int, pools: _Pools) -> Tensor:
        *weights, bias = self.weights
        rows = rows_of(inputs.z)
        operands = (*inputs.tokens(token), *weights, *pools, rows)
        o = gated_delta_step(*operands, conv_bias=bias, backend=self._step_backend, **self._options)
        return o.view(len(rows), 1, -1)


def in_dtype_or_fp32(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Under autocast, a weight may have another 16-bit dtype than the inputs."""
    return tensor if tensor.dtype == dtype else tensor.float()


def prefill_backend(backend: str | None, dtype: torch.dtype) -> str | None:
    """The prefills of `cuda` take no fp16, and its steps do."""
    return None if (backend, dtype) == ("cuda", torch.float16) else backend
