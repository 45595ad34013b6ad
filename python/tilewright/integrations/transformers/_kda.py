"""Kimi delta attention: transformers' `forward`, with our ops as its two rules."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from tilewright import chunk_kda, recurrent_kda
from tilewright.integrations._compatibility import named_parameters
from tilewright.integrations._obstacles import common_obstacle
from tilewright.integrations._rebind import rebind
from tilewright.integrations.transformers._delta_core import in_dtype_or_fp32, prefill_backend
from tilewright.integrations.transformers._delta_memory import Memory
from tilewright.integrations.transformers._delta_trial import Forward, Helpers
from tilewright.integrations.transformers._linear_attention import (
    Body,
    LinearAttention,
    rule_obstacle,
)
from tilewright.integrations.transformers._packing import BOUNDS

_RAW_GATE = "_raw_forget_gate"


class KimiDeltaAttention(LinearAttention):
    """Kimi Linear's. Its forget gate stops after its projections, and our ops do the rest."""

    _absorbed = "forget_gate"
    _trial_sizes: ClassVar = {"linear_num_heads": 3, "linear_head_dim": 8}

    def attributes(self, layer: nn.Module) -> dict[str, object]:
        return {_RAW_GATE: partial(_raw_gate, layer)}

    def _unfollowed(self, heeded: set[str]) -> set[str]:
        """Our ops' names are flash-linear-attention's, to which transformers may hand them."""
        return heeded | {BOUNDS, *named_parameters(chunk_kda)}

    def _body(self, backend: str | None, helpers: Helpers) -> Body:
        rules = {"chunk_kimi_delta_attention": _prefill, "recurrent_kimi_delta_attention": _step}
        forward = rebind(self._plain, {**helpers, **rules}, {self._absorbed: _RAW_GATE})
        return partial(self._run, forward, backend)

    def _run(
        self, forward: Forward, backend: str | None, layer: Any, given: dict[str, Any]
    ) -> Tensor | str:
        x, cache, mask = (given.get(name) for name in self._parameters[:3])
        assert isinstance(x, Tensor)
        gate, memory = layer.forget_gate, Memory(cache, layer.layer_idx)
        if obstacle := (
            rule_obstacle(x.dtype, layer.head_dim)
            or memory.obstacle(len(x), is_packed=False)
            or common_obstacle(x, gate.A_log, gate.dt_bias, *memory.tensors)
        ):
            return obstacle
        call = _Call(gate.A_log.flatten(), gate.dt_bias, memory.records, backend)
        return forward(layer, x, cache, mask, tilewright_call=call)


class _Call(NamedTuple):
    """What the rules need beside their own arguments. `forward` passes it on with its keywords."""

    A_log: Tensor
    dt_bias: Tensor
    keeps_old_states: bool
    backend: str | None

    def gates(self, g: Tensor, beta: Tensor, dtype: torch.dtype) -> dict[str, Any]:
        tensors = {"g": g, "beta": beta, "A_log": self.A_log, "dt_bias": self.dt_bias}
        return {name: in_dtype_or_fp32(tensor, dtype) for name, tensor in tensors.items()}


def _raw_gate(layer: Any, x: Tensor) -> Tensor:
    gate = layer.forget_gate
    return gate.f_b_proj(gate.f_a_proj(x)).unflatten(-1, (-1, layer.head_dim))


def _prefill(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, tilewright_call: _Call, **options: Any
) -> tuple[Tensor, Tensor | None]:
    options |= tilewright_call.gates(g, beta, q.dtype)
    backend = prefill_backend(tilewright_call.backend, q.dtype)
    return chunk_kda(_in_rows(q), _in_rows(k), _in_rows(v), backend=backend, **options)


def _step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, tilewright_call: _Call, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """It updates the cache's own state where it may, which the cache then copies onto itself."""
    options |= tilewright_call.gates(g, beta, q.dtype)
    state, wanted = options.pop("initial_state"), options.pop("output_final_state")
    if tilewright_call.keeps_old_states:
        state = state.clone()
    heads = _in_rows(q), _in_rows(k), _in_rows(v)
    o = recurrent_kda(*heads, state=state, backend=tilewright_call.backend, **options)
    return o, state if wanted else None


def _in_rows(heads: Tensor) -> Tensor:
    """PyTorch's convolution leaves the tokens of a channel together, and the kernels want rows."""
    return heads if heads.stride(-1) == 1 else heads.contiguous()
