"""Our prolog in place of SGLang's fused one, which makes the queries and writes the keys."""

from types import MethodType
from typing import Any

from sglang.srt.layers.attention.dsa.dsa_indexer import get_kv_shard_pool
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.layers.quantization import fp8_utils
from sglang.srt.model_executor.forward_context import (
    get_token_to_kv_pool,
)
from sglang.srt.runtime_context import get_exec, remote_instance_transfer_engine_enabled
from torch import Tensor

from tilewright import indexer_prolog, quantize_fp8
from tilewright.integrations._block_fp8 import BLOCK
from tilewright.integrations._indexer_weights import read_in_place
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._indexer.selection import PAGE


def obstacle(layer: Any) -> str | None:
    offload = get_exec().offload
    if not layer.use_dsa_indexer_fusion or layer.fused_indexer_hadamard:
        return "we would need a copy of its weights"
    if {type(layer.wq_b), type(layer.wk_weights_proj)} != {ReplicatedLinear}:
        return "it has LoRA"
    if offload.cpu_offload_gb > 0 or offload.offload_group_size > 0:
        return "weights are offloaded"
    if remote_instance_transfer_engine_enabled():
        return "other servers read its weights by address, and we would move its norm's"
    if layer.ssmax_scaling_s is not None or type(layer.k_norm).__name__ != "LayerNorm":
        return "it scales its heads by position, or has no LayerNorm"
    if getattr(layer.wq_b.quant_method, "weight_block_size", None) != [BLOCK, BLOCK]:
        return "its queries' weights are not in block-scaled fp8"
    if not fp8_utils.get_fp8_gemm_runner_backend().is_auto():
        return "you chose with --fp8-gemm-backend"
    return None


def serve(layer: Any) -> None:
    queries = layer.wq_b
    layer.tilewright_weights = read_in_place(layer, queries.weight_scale_inv, _layers.BACKEND)
    options = getattr(queries.quant_method.w8a8_block_fp8_linear, "keywords", {})
    layer.tilewright_power_of_two = options.get("act_scale_ue8m0", False)
    layer._fused_q_prepare_and_store = MethodType(prepare, layer)


def prepare(
    self: Any,
    x: Any,
    q_lora: Any,
    positions: Tensor,
    forward_batch: Any,
    layer_id: int,
    act_quant: Any,
    *,
    num_tokens: int | None = None,
    enable_dual_stream: bool = True,
) -> Any:
    """`act_quant` and `enable_dual_stream` only choose among SGLang's kernels."""
    pool = get_token_to_kv_pool()
    if isinstance(x, tuple) or isinstance(q_lora, tuple) or not _is_plain(pool):
        arguments = x, q_lora, positions, forward_batch, layer_id, act_quant
        options = {"num_tokens": num_tokens, "enable_dual_stream": enable_dual_stream}
        return type(self)._fused_q_prepare_and_store(self, *arguments, **options)
    rows = x, q_lora, positions, forward_batch.out_cache_loc
    x, q_lora, positions, slots = rows if num_tokens is None else (r[:num_tokens] for r in rows)
    pages = pool.get_index_k_with_scale_buffer(layer_id=layer_id).unflatten(1, (PAGE, -1))
    codes, scales = quantize_fp8(q_lora, power_of_two=self.tilewright_power_of_two)
    cos, sin = self._indexer_cos_sin_cache.chunk(2, dim=1)
    q, _, weights = indexer_prolog(
        *(x, codes, scales, cos, sin, slots, pages, None, self.tilewright_weights),
        positions=positions,
        eps=self.k_norm.variance_epsilon,
        is_neox=self.is_neox_style,
    )
    return q, weights[:, :, None]


def _is_plain(pool: Any) -> bool:
    """Whether this rank holds every layer's pages, whole."""
    is_split = hasattr(pool, "_is_layer_owned") or get_kv_shard_pool(pool) is not None
    return pool.index_page_size == PAGE and not is_split
