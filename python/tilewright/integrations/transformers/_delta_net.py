"""Gated delta net layers: transformers' projections, with one op of ours between them."""

from abc import abstractmethod
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from tilewright.integrations._obstacles import common_obstacle
from tilewright.integrations.transformers._delta_core import TAPS, Core, Projections
from tilewright.integrations.transformers._delta_memory import Memory
from tilewright.integrations.transformers._delta_trial import Helpers
from tilewright.integrations.transformers._linear_attention import (
    Body,
    LinearAttention,
    rule_obstacle,
)
from tilewright.integrations.transformers._packing import BOUNDS, STARTS


class DeltaNet(LinearAttention):
    _absorbed = "norm"
    _trial_sizes: ClassVar = {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
    }

    @abstractmethod
    def _project(self, layer: Any, x: Tensor) -> Projections: ...

    def _unfollowed(self, heeded: set[str]) -> set[str]:
        return heeded - {BOUNDS, "seq_idx"}

    def _body(self, backend: str | None, helpers: Helpers) -> Body:
        self._mask = self.lookup("apply_mask_to_padding_states")
        return partial(self._run, backend)

    def _run(self, backend: str | None, layer: Any, given: dict[str, Any]) -> Tensor | str:
        x, cache, mask = (given.get(name) for name in self._parameters[:3])
        assert isinstance(x, Tensor)
        bounds, starts = given.get(BOUNDS), given.get(STARTS)
        is_packed = bounds is not None or starts is not None
        if given.get("seq_idx") is not None and not is_packed:  # else it only repeats the bounds
            return "it is given seq_idx with no bounds"
        memory = Memory(cache, layer.layer_idx)
        if obstacle := _layer_obstacle(layer, x) or memory.obstacle(len(x), is_packed):
            return obstacle

        inputs = self._project(layer, self._mask(x, mask))
        core = Core(layer, inputs.qkv.dtype, backend)
        if obstacle := _dtype_obstacle(inputs) or common_obstacle(
            *inputs, *core.weights, *memory.tensors
        ):
            return obstacle
        if is_packed:
            return layer.out_proj(core.run_packed(inputs, memory, bounds, starts))
        return layer.out_proj(core.run(inputs, memory))


class SplitDeltaNet(DeltaNet):
    """Qwen3.5's and Qwen3.5-MoE's, with a projection for each input."""

    def _project(self, layer: Any, x: Tensor) -> Projections:
        qkv, z = layer.in_proj_qkv(x), layer.in_proj_z(x).unflatten(2, (-1, layer.head_v_dim))
        return Projections(qkv, z, beta=layer.in_proj_b(x), g=layer.in_proj_a(x))


class InterleavedDeltaNet(DeltaNet):
    """Qwen3-Next's, whose two projections are in the order of the key heads."""

    def _project(self, layer: Any, x: Tensor) -> Projections:
        projected = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        *qkv, z, beta, g = layer.fix_query_key_value_ordering(*projected)
        return Projections(torch.cat([heads.flatten(2) for heads in qkv], dim=2), z, g, beta)


def _layer_obstacle(layer: Any, x: Tensor) -> str | None:
    if layer.conv_kernel_size != TAPS or layer.activation not in ("silu", "swish"):
        return f"its convolution has {layer.conv_kernel_size} taps and {layer.activation}"
    if layer.norm.activation not in ("silu", "sigmoid"):
        return f"its norm is gated by {layer.norm.activation}"
    return rule_obstacle(x.dtype, layer.head_k_dim, layer.head_v_dim)


def _dtype_obstacle(inputs: Projections) -> str | None:
    dtype = inputs.qkv.dtype
    if inputs.z.dtype != dtype or not {inputs.g.dtype, inputs.beta.dtype} <= {dtype, torch.float32}:
        return "it mixes dtypes"
    return None
