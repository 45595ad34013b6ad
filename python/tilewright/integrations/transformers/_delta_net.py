"""A gated delta net layer on our prefill and decode ops.

They take the raw gates and the shared key heads, and decode writes into the cache's own state, so
nothing but the convolution and the last norm is left between the projections.
"""

import sys
from abc import abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright._runtime.checks import HALF_DTYPES
from tilewright.gated_delta_rule._validate import MAX_HEAD_DIM
from tilewright.gated_delta_rule.api import chunk_gated_delta_rule, recurrent_gated_delta_rule
from tilewright.integrations.transformers._forward import Forward, Notes, readable


class Projections(NamedTuple):
    qkv: Tensor  # [B, T, channels], before the convolution
    z: Tensor  # the outputs' gate, with as many values as they
    decay: Tensor  # [B, T, value heads], raw
    beta: Tensor  # the same


class DeltaNet(Forward):
    def __init__(self, layer: Any, backend: str | None, notes: Notes) -> None:
        super().__init__(layer, backend, notes)
        modeling = sys.modules[type(layer).__module__]
        self._convolve_step = modeling.causal_conv1d_update
        self._convolve_run = modeling.causal_conv1d_fn

    @abstractmethod
    def _project(self, x: Tensor) -> Projections: ...

    def obstacle(
        self, x: Tensor, cache_params: Any = None, *args: Any, **kwargs: Any
    ) -> str | None:
        layer = self.layer
        if x.dtype not in (*HALF_DTYPES, torch.float32):
            return f"in {x.dtype}"
        if max(layer.head_k_dim, layer.head_v_dim) > MAX_HEAD_DIM:
            return f"with heads larger than {MAX_HEAD_DIM}"
        if not readable((layer.A_log, layer.dt_bias, layer.conv1d.weight), x):
            return "with offloaded, sharded or differently typed weights"
        if kwargs.get("cu_seq_lens_q") is not None:
            return "on packed batches, whose bounds it honours only with flash-linear-attention"
        state = self._state(cache_params)
        if state is not None and (state.dtype != torch.float32 or state.requires_grad):
            return "with a cached state that is not fp32, or has gradients"
        return None

    def run(
        self,
        x: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        layer, cache = self.layer, cache_params
        batch, length, _ = x.shape
        if attention_mask is not None:
            x = x * attention_mask.unsqueeze(2).to(x.dtype)
        qkv, z, decay, beta = self._project(x)
        state = self._state(cache)
        decoding = state is not None and length == 1

        channels = self._convolve(qkv.mT, cache, decoding, kwargs)
        # By way of one axis, so that even an axis of one gets a stride that the kernels can align.
        rows = channels.mT.contiguous().view(-1).view(batch, length, -1)
        q, k, v = rows.split([layer.key_dim, layer.key_dim, layer.value_dim], dim=2)
        q, k = (heads.unflatten(2, (-1, layer.head_k_dim)) for heads in (q, k))
        inputs = (q, k, v.unflatten(2, (-1, layer.head_v_dim)), decay, beta)
        options = {
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
            "backend": self.backend,
        }
        if state is not None and decoding:
            o = recurrent_gated_delta_rule(*inputs, state, **options)
        else:
            o, state = chunk_gated_delta_rule(*inputs, None, state, cache is not None, **options)
            if cache is not None:
                cache.update_recurrent_state(state, layer.layer_idx)

        gated = layer.norm(o.view(-1, layer.head_v_dim), z.reshape(-1, layer.head_v_dim))
        return layer.out_proj(gated.reshape(batch, length, -1))

    def _state(self, cache: Any) -> Tensor | None:
        index = self.layer.layer_idx
        if cache is None or not cache.has_previous_state(index, state_idx=0):
            return None
        return cache.layers[index].recurrent_states[0]

    def _convolve(self, x: Tensor, cache: Any, decoding: bool, options: dict[str, Any]) -> Tensor:
        """The short convolution of `x` [B, channels, T], with whichever kernel transformers has."""
        layer = self.layer
        index, length = layer.layer_idx, x.shape[2]
        weight, bias = layer.conv1d.weight[:, 0], layer.conv1d.bias
        if decoding and not cache.layers[index].record_past:
            window = cache.layers[index].conv_states[0]
            return self._convolve_step(x, window, weight, bias, layer.activation)
        if cache is not None:
            x = cache.update_conv_state(x, index, conv_kernel_size=layer.conv_kernel_size)
        y = self._convolve_run(x, weight, bias, activation=layer.activation, **options)
        return y[..., -length:]


class FusedDeltaNet(DeltaNet):
    """Qwen3-Next's, with two projections whose outputs are grouped by key head."""

    def _project(self, x: Tensor) -> Projections:
        layer = self.layer
        grouped = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        *qkv, z, beta, decay = layer.fix_query_key_value_ordering(*grouped)
        return Projections(torch.cat([heads.flatten(2) for heads in qkv], dim=2), z, decay, beta)


class SplitDeltaNet(DeltaNet):
    """Qwen3.5's, with a projection for each part."""

    def _project(self, x: Tensor) -> Projections:
        layer = self.layer
        parts = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_a, layer.in_proj_b)
        return Projections(*(project(x) for project in parts))
