"""One step of a layer: vLLM's convolution, then our rule. Its decodes lie before its prompts."""

from typing import Any

from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as qwen
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tilewright import recurrent_gated_delta_rule
from tilewright.integrations.vllm._delta_net.prefill import NULL_ROW, Prefill

_Inputs = tuple[Tensor, ...]  # q, k, v, g and beta, with tokens first


class Core:
    """`step` is vLLM's `GDNAttentionMetadata`."""

    def __init__(self, layer: Any, step: Any, backend: str | None) -> None:
        self._layer, self._step = layer, step
        conv_pool, self._pool = layer.kv_cache
        self._conv_pool = conv_pool if is_conv_state_dim_first() else conv_pool.mT
        self._conv_weight = layer.conv1d.weight.flatten(1)
        self._key_heads = layer.num_k_heads // layer.tp_size
        self._options = {"state_v_first": True, "null_index": NULL_ROW, "backend": backend}
        self._raw_options = self._options | {
            "A_log": layer.A_log,
            "dt_bias": layer.dt_bias,
            "use_qk_l2norm_in_kernel": True,
            "use_beta_sigmoid_in_kernel": True,
        }

    def run(self, qkv: Tensor, beta: Tensor, g: Tensor, out: Tensor) -> None:
        """All three inputs are raw projections."""
        step = self._step
        qkv, beta, g, out = (tensor[: step.num_actual_tokens] for tensor in (qkv, beta, g, out))
        if not step.num_prefills:
            self._decode((*self._split(self._convolve_decodes(qkv)), g, beta), out)
        elif decodes := step.num_decode_tokens:
            inputs = (*self._split(self._convolve(qkv)), g, beta)
            self._decode(tuple(tensor[:decodes] for tensor in inputs), out[:decodes])
            prompts = tuple(tensor[decodes:] for tensor in inputs)
            self._prefill(qkv, prompts, out[decodes:], self._raw_options)
        elif self._has_fused_convolution(qkv):
            self._prefill(qkv, self._convolve_and_gate(qkv, g, beta), out, self._options)
        else:
            self._prefill(qkv, (*self._split(self._convolve(qkv)), g, beta), out, self._raw_options)

    def _decode(self, inputs: _Inputs, out: Tensor) -> None:
        q, k, v, g, beta = (tensor[:, None] for tensor in inputs)
        rows = self._step.non_spec_state_indices_tensor[: len(out)]
        options: dict[str, Any] = self._raw_options
        recurrent_gated_delta_rule(
            q, k, v, g, beta, self._pool, state_indices=rows, out=out[:, None], **options
        )

    def _prefill(self, qkv: Tensor, inputs: _Inputs, out: Tensor, options: dict[str, Any]) -> None:
        step = self._step
        if not hasattr(step, "tilewright_prefill"):  # the first layer to see this step
            step.tilewright_prefill = _plan(step)
        step.tilewright_prefill.run(inputs, self._pool, out, options, lambda: self._export(qkv))

    def _export(self, qkv: Tensor) -> None:
        """Copies each checkpoint's state and last raw inputs to the checkpoint's own row."""
        step = self._step
        if step.checkpoint is not None:
            MambaPrefillCheckpointExporter(state_len=self._conv_weight.shape[1] - 1).export(
                step.checkpoint,
                raw_qkv=qkv,
                conv_state=self._conv_pool,
                cu_seqlens=step.non_spec_query_start_loc,
                recurrent_checkpoint=self._pool,
                recurrent_state=self._pool,
                recurrent_rows=step.non_spec_state_indices_tensor.contiguous(),
            )

    def _split(self, qkv: Tensor) -> _Inputs:
        key_width = self._key_heads * self._layer.head_k_dim
        q, k, v = qkv.split([key_width, key_width, qkv.shape[1] - 2 * key_width], dim=1)
        key_heads = (self._key_heads, -1)
        value_heads = (-1, self._layer.head_v_dim)
        return q.unflatten(1, key_heads), k.unflatten(1, key_heads), v.unflatten(1, value_heads)

    def _convolve_decodes(self, qkv: Tensor) -> Tensor:
        layer, rows = self._layer, self._step.non_spec_state_indices_tensor[: len(qkv)]
        weights = (self._conv_weight, layer.conv1d.bias, layer.activation)
        return qwen.causal_conv1d_update(qkv, self._conv_pool, *weights, conv_state_indices=rows)

    def _convolve(self, qkv: Tensor) -> Tensor:
        layer, step = self._layer, self._step
        return qwen.causal_conv1d_fn(
            qkv.T,
            self._conv_weight,
            layer.conv1d.bias,
            activation=layer.activation,
            conv_states=self._conv_pool,
            metadata=step,
            **self._sequences(),
        ).T

    def _has_fused_convolution(self, qkv: Tensor) -> bool:
        """From vLLM 0.35 on, a faster kernel takes steps of prompts alone."""
        layer = self._layer
        return (
            hasattr(qwen, "gdn_prefill_conv")
            and layer.conv1d.bias is None
            and layer.activation in ("silu", "swish")
            and qwen.gdn_prefill_conv_supported(
                qkv, self._conv_weight, self._conv_pool, layer.head_k_dim, layer.head_v_dim
            )
        )

    def _convolve_and_gate(self, qkv: Tensor, g: Tensor, beta: Tensor) -> _Inputs:
        return qwen.gdn_prefill_conv(
            qkv,
            self._conv_weight,
            self._conv_pool,
            a=g,
            b=beta,
            A_log=self._layer.A_log,
            dt_bias=self._layer.dt_bias,
            num_k_heads=self._key_heads,
            head_dim=self._layer.head_k_dim,
            **self._sequences(),
        )

    def _sequences(self) -> dict[str, Tensor]:
        return {
            "query_start_loc": self._step.non_spec_query_start_loc,
            "cache_indices": self._step.non_spec_state_indices_tensor,
            "has_initial_state": self._step.has_initial_state,
        }


def _plan(step: Any) -> Prefill:
    cuts = []
    if checkpoint := step.checkpoint:
        cuts = list(zip(checkpoint.query_lens, checkpoint.offsets, strict=True))[step.num_decodes :]
    bounds, rows = step.prefill_query_start_loc, step.prefill_state_indices
    return Prefill(bounds, rows, step.prefill_has_initial_state, cuts)
