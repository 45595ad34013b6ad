"""The kernels that vLLM runs between a Qwen3.5 layer's projections."""

import importlib
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernels.gated_delta_rule.net_cases import Inputs
from kernels.workload import Outputs, Step
from tools.bench.rivals.common import after_a_null_row, compiled, vllm_ops

_CONV = "vllm.model_executor.layers.mamba.ops.causal_conv1d"
_FLA = "vllm.third_party.flash_linear_attention.ops"
_CONV_TILE = 8  # tokens


def _gated_norm(o: Tensor, z: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (F.rms_norm(o.float(), weight.shape, weight.float(), eps) * F.silu(z.float())).to(
        o.dtype
    )


class _Layer:
    """A call's inputs as vLLM keeps them."""

    def __init__(self, inputs: Inputs) -> None:
        self.qkv, self.z, self.weight = inputs["qkv"], inputs["z"], inputs["conv_weight"]
        self.gates = [inputs[name] for name in ("g", "beta", "A_log", "dt_bias")]
        self.norm_weight, self.eps = inputs["norm_weight"], inputs["eps"]
        self.conv_state = after_a_null_row(inputs["conv_state"].mT).mT
        self.state = after_a_null_row(inputs["state"])
        self.rows = inputs["state_indices"].view(len(inputs["state_indices"]), -1) + 1
        self.homes = self.rows[:, 0].contiguous()
        self.scale = self.state.shape[3] ** -0.5
        self._conv, self._norm = importlib.import_module(_CONV), compiled(_gated_norm)

    def convolve_step(self, **drafts: Any) -> Tensor:
        arguments = self.qkv, self.conv_state, self.weight, None, "silu", self.homes
        return self._conv.causal_conv1d_update(
            *arguments, out=self.qkv.new_empty(self.qkv.shape), **drafts
        )

    def convolve_prefill(self, bounds: Tensor, resumed: Tensor, grid: SimpleNamespace) -> Tensor:
        arguments = self.qkv.T, self.weight, None, self.conv_state, bounds, self.homes, resumed
        return self._conv.causal_conv1d_fn(*arguments, metadata=grid).T

    def norm(self, o: Tensor) -> Tensor:
        """vLLM leaves this to `torch.compile`, once for any count of tokens."""
        for by_token in o, self.z:
            torch._dynamo.maybe_mark_dynamic(by_token, 0)
        return self._norm(o, self.z, self.norm_weight, self.eps)

    def written(self, o: Tensor) -> Outputs:
        return o, self.conv_state[1:], self.state[1:]


def vllm_prefill(sets: Sequence[Inputs]) -> list[Step]:
    """On Hopper its rule is FlashInfer's."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    prepare = importlib.import_module(f"{_FLA}.fused_gdn_prefill_post_conv").fused_post_conv_prep
    bounds, resumed = sets[0]["cu_seqlens"], sets[0]["has_initial_state"]
    grid, is_new = _conv_grid(bounds), ~resumed.view(-1, 1, 1, 1)
    options = {"cu_seqlens": bounds.long(), "max_seqlen": int(bounds.diff().max())}
    value_heads, value_dim, key_dim = sets[0]["state"].shape[1:]
    key_heads = (sets[0]["qkv"].shape[1] - value_heads * value_dim) // (2 * key_dim)

    def step(layer: _Layer) -> Outputs:
        mixed = layer.convolve_prefill(bounds, resumed, grid)
        tokens = prepare(mixed, *layer.gates, key_heads, key_dim, value_dim, output_g_exp=True)
        start = layer.state[layer.homes].masked_fill_(is_new, 0)
        o, layer.state[layer.homes] = chunk_gated_delta_rule(
            *tokens, initial_state=start, output_final_state=True, **options
        )
        return layer.written(layer.norm(o))

    return [partial(step, _Layer(inputs)) for inputs in sets]


def vllm_step(sets: Sequence[Inputs]) -> list[Step]:
    """For one token of each sequence."""
    kernels = importlib.import_module(f"{_FLA}.fused_recurrent")

    def step(layer: _Layer) -> Outputs:
        o = layer.z.new_empty(layer.z.shape)
        kernels.fused_recurrent_gated_delta_rule_packed_decode(
            layer.convolve_step(),
            *layer.gates,
            layer.scale,
            layer.state,
            o[:, None],
            layer.homes,
            True,
        )
        return layer.written(layer.norm(o))

    return [partial(step, _Layer(inputs)) for inputs in sets]


def vllm_drafts(sets: Sequence[Inputs]) -> list[Step]:
    """One CUDA kernel for the rule and the norm. vLLM runs it for drafts, and it needs none."""
    fused, indices = vllm_ops().fused_gdn_decode_post_conv_mtp, sets[0]["state_indices"]
    bounds, accepted = torch.arange(len(indices) + 1).to(indices), torch.ones_like(indices)
    drafts = {}
    if indices.dim() == 2:
        bounds, accepted = sets[0]["cu_seqlens"], sets[0]["num_accepted_tokens"]
        drafts = {
            "query_start_loc": bounds,
            "num_accepted_tokens": accepted,
            "max_query_len": indices.shape[1],
        }

    def step(layer: _Layer) -> Outputs:
        o = layer.z.new_empty(layer.z.shape)
        rule = (
            layer.convolve_step(**drafts),
            *layer.gates,
            layer.rows,
            bounds,
            accepted,
            layer.state,
        )
        fused(*rule, layer.z, layer.norm_weight, o, layer.scale, layer.eps, "silu")
        return layer.written(o)

    return [partial(step, _Layer(inputs)) for inputs in sets]


def _conv_grid(bounds: Tensor) -> SimpleNamespace:
    """Each program's sequence and tile, which vLLM lists once for all layers."""
    counts = -(-bounds.diff() // _CONV_TILE)
    tiles = torch.cat([torch.arange(count) for count in counts.tolist()]).to(bounds)
    tables = {"batch_ptr": torch.repeat_interleave(counts), "token_chunk_offset_ptr": tiles}
    sizes = {name: len(tiles) for name in ("tot", "mlist", "mlist_len", "offsetlist")}
    return SimpleNamespace(nums_dict={_CONV_TILE: tables | sizes}, **tables)
