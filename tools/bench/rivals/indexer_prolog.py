"""The engines' prolog: DeepGEMM and cuBLAS, then a fused kernel each for the keys and the queries.

Both use the DeepGEMM that vLLM ships.
"""

import importlib
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from kernels.indexer.inputs import Inputs
from kernels.workload import Step
from tools.bench.rivals.common import deep_gemm, for_tma

_MAX_TOKENS_ON_TWO_STREAMS = 1024  # SGLang's
_LEAST_WIDTH = 16


class _Layer:
    """A call's inputs as an engine keeps them."""

    def __init__(self, inputs: Inputs) -> None:
        w, self._gemm, self.x = inputs["w"], deep_gemm().fp8_gemm_nt, inputs["x"]
        self.heads, self.head_dim = w.w_proj.shape[1], w.wk.shape[1]
        self._q_norm = inputs["q_norm"], for_tma(inputs["q_norm_scale"])
        self._w_qb = w.w_qb.T.contiguous(), w.w_qb_scale.T.contiguous()
        self._merged = torch.cat([w.wk, w.w_proj], dim=1).T.contiguous()
        self.norm = w.ln_gamma.float(), w.ln_beta.float(), inputs["eps"]
        self.table = torch.cat([inputs["cos"], inputs["sin"]], dim=1)
        self.positions, self.slots = inputs["positions"], inputs["slots"]
        self.cache, self.is_neox = inputs["k_cache"], inputs["is_neox"]

    def keys_and_weights(self) -> Sequence[Tensor]:
        both = torch.nn.functional.linear(self.x, self._merged)
        return both[:, : self.head_dim], both[:, self.head_dim :]

    def new_queries(self) -> Tensor:
        return self.x.new_empty(len(self.x), self.heads, self.head_dim)

    def multiply(self, queries: Tensor) -> None:
        self._gemm(self._q_norm, self._w_qb, queries.flatten(1))


def sglang(sets: Sequence[Inputs]) -> list[Step]:
    package = "sglang.kernels.ops.attention.dsa"
    store = importlib.import_module(f"{package}.indexer_k").fused_k_indexer_norm_rope_store
    encode = importlib.import_module(f"{package}.indexer_q").fused_q_indexer_rope_first_quant
    spare = torch.cuda.Stream()

    def step(layer: _Layer) -> Sequence[Tensor]:
        main, q = torch.cuda.current_stream(), layer.new_queries()
        side = spare if len(q) <= _MAX_TOKENS_ON_TWO_STREAMS else main
        rope, style = (
            (layer.table, layer.positions),
            {"hadamard": True, "neox_style": layer.is_neox},
        )
        side.wait_stream(main)
        k, weights = layer.keys_and_weights()
        with torch.cuda.stream(side):
            layer.multiply(q)
        main.wait_stream(side)
        side.wait_stream(main)
        codes, folded = encode(q, weights, q[0].numel() ** -0.5, *rope, **style)
        with torch.cuda.stream(side):
            pages, page = layer.cache.flatten(1), layer.cache.shape[1]
            store(k, pages, layer.slots, *layer.norm, *rope, page, **style)
        main.wait_stream(side)
        return codes, folded[..., 0], layer.cache

    return [partial(step, _Layer(inputs)) for inputs in sets]


def vllm(sets: Sequence[Inputs]) -> list[Step]:
    """Its two kernels also do MLA's norms and RoPE, which get the least work that they take."""
    kernels = importlib.import_module("vllm.models.deepseek_v32.common.kernels")
    latent = sets[0]["x"].new_ones(len(sets[0]["x"]), _LEAST_WIDTH)
    turned = latent.new_ones(len(latent), 2, 2 * sets[0]["cos"].shape[1])
    indices, one = latent[:, :1].int(), latent.new_ones(1, dtype=torch.float32)

    def step(layer: _Layer) -> Sequence[Tensor]:
        (k, weights), q = layer.keys_and_weights(), layer.new_queries()
        of_mla = *(latent, latent[0], 1e-6) * 2, turned[:, 0], layer.table
        style = {"index_rope_interleave": not layer.is_neox}
        of_keys = k, *layer.norm, layer.table, indices, layer.slots, layer.slots, layer.cache
        kernels.fused_norm_rope(layer.positions, *of_mla, *of_keys, mla_k_scale=one, **style)
        layer.multiply(q)
        queries = turned, layer.table, q, layer.table, turned, one, weights
        factors = layer.head_dim**-0.5, layer.heads**-0.5
        found = kernels.fused_q(layer.positions, *queries, *factors, quantize_mqa=False, **style)
        return *found[:2], layer.cache

    return [partial(step, _Layer(inputs)) for inputs in sets]
