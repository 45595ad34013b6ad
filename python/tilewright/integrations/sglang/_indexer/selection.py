"""What takes the place of the two methods in which SGLang's `Indexer` scores and selects keys."""

from types import MethodType
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import get_token_to_kv_pool
from torch import Tensor

from tilewright import indexer_topk
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._report import report

PAGE = 64


def _get_topk_paged(
    self: Any, forward_batch: Any, layer_id: int, q_fp8: Tensor, weights: Tensor, metadata: Any
) -> Any:
    """For decodes and drafts. Each token has a row of the page table, and a length."""
    if _is_left(metadata):
        return type(self)._get_topk_paged(self, forward_batch, layer_id, q_fp8, weights, metadata)
    tokens = sum(metadata.get_dsa_extend_len_cpu())
    table, lengths = metadata.get_page_table_64()[:tokens], metadata.get_seqlens_expanded()[:tokens]
    if tokens and forward_batch.forward_mode.is_target_verify():
        drafts = (
            tokens // metadata.get_seqlens_int32().shape[0]
        )  # as one sequence, they share reads
        table, lengths = table[::drafts], lengths[drafts - 1 :: drafts]
    return _select(self, layer_id, q_fp8, weights, metadata, (table, lengths, None), None)


def _get_topk_ragged(
    self: Any,
    forward_batch: Any,
    layer_id: int,
    q_fp8: Tensor,
    weights: Tensor,
    metadata: Any,
    topk_result: Tensor | None = None,
    x: Tensor | None = None,
) -> Any:
    """For prefills. Only a gate on the heads reads `x`, and we serve no layer that has one."""
    if _is_left(metadata):
        arguments = forward_batch, layer_id, q_fp8, weights, metadata, topk_result, x
        return type(self)._get_topk_ragged(self, *arguments)
    bounds = metadata.attn_metadata.cu_seqlens_q
    sequences = metadata.get_page_table_64(), metadata.get_seqlens_int32(), bounds
    return _select(self, layer_id, q_fp8, weights, metadata, sequences, topk_result)


METHODS = _get_topk_paged, _get_topk_ragged


def serve(layer: Any) -> None:
    for method in METHODS:
        setattr(layer, method.__name__, MethodType(method, layer))


def _select(
    layer: Any,
    layer_id: int,
    q: Tensor,
    weights: Tensor,
    metadata: Any,
    sequences: tuple[Tensor, Tensor, Tensor | None],
    out: Tensor | None,
) -> Tensor:
    """Names each key as the batch's attention will read it. Padded tokens select none."""
    tokens = sum(metadata.get_dsa_extend_len_cpu())
    if out is None:
        out = q.new_empty(q.shape[0], layer.index_topk, dtype=torch.int32)
        out[tokens:] = -1
    pages = layer._get_index_k_read_buffer(get_token_to_kv_pool(), layer_id)
    is_fused = envs.SGLANG_DSA_FUSE_TOPK.get() and not metadata.force_unfused_topk
    is_paged = metadata.topk_transform_method == TopkTransformMethod.PAGED
    keys = indexer_topk(
        *(q[:tokens], None, weights[:tokens, :, 0], pages.unflatten(1, (PAGE, -1)), None),
        *(*sequences, layer.index_topk),
        return_slots=is_fused and is_paged,
        out=out[:tokens],
        backend=_layers.BACKEND,
    )
    if is_fused and not is_paged:  # among the keys of all sequences, end to end
        keys.addcmul_(keys >= 0, metadata.attn_metadata.topk_indices_offset[:tokens, None])
    return out


def _is_left(metadata: Any) -> bool:
    if why := _obstacle(metadata):
        report.say_once(f"tilewright leaves the indexer to SGLang in batches {why}.")
    return bool(why)


def _obstacle(metadata: Any) -> str | None:
    if type(metadata) is not DSAIndexerMetadata:
        return f"that a {type(metadata).__name__} describes"
    batch = metadata.attn_metadata
    if batch.shard_q_bounds is not None or batch.prefill_cp_sharded:
        return "whose queries are dealt out among ranks"
    tables = metadata.indexer_page_table, batch.indexer_logical_page_table
    pages = {batch.page_size, get_token_to_kv_pool().index_page_size}
    if pages != {PAGE} or any(table is not None for table in tables):
        return f"whose keys and attention do not share pages of {PAGE}"
    return None
