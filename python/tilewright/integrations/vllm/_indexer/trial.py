"""Has vLLM's own builder describe a small batch, and compares our selection with vLLM's."""

from itertools import accumulate
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations._indexer_trial import random_codes, random_pages, require_same_keys
from tilewright.integrations._trial import Normal
from tilewright.integrations.vllm._indexer import batch, selection
from tilewright.integrations.vllm._indexer.selection import Selection

PAGE = 64


def require_same_selection(stand_in: Selection, indexer: Any, device: torch.device) -> None:
    """Of two decodes and two prefills, each with more keys than it selects or with fewer."""
    config = get_current_vllm_config()
    top_k, drafted = indexer.topk_tokens, 1 + config.num_speculative_tokens
    decodes = [(drafted, 2 * top_k + 3), (drafted, drafted + 9)]
    requests = decodes[: config.scheduler_config.max_num_seqs]  # which sizes the builder's buffers
    requests += [(drafted + 20, 2 * top_k + 70), (drafted + 5, drafted + 5)]
    metadata = describe(indexer, requests, device)
    given = arguments(indexer, requests, device)
    if why := selection.obstacle(given) or batch.obstacle(metadata):
        raise Incompatible(why)

    buffer = {"topk_indices_buffer": given["topk_indices_buffer"].clone()}
    ours = stand_in.select(given | buffer, metadata)
    with override_forward_context(ForwardContext({}, {indexer.k_cache.prefix: metadata}, {})):
        stand_in.theirs(**given)
    require_same_keys(ours, given["topk_indices_buffer"])


def describe(indexer: Any, requests: list[tuple[int, int]], device: torch.device) -> Any:
    """Each request is its new tokens and its keys. Their pages are shuffled."""
    counts, lengths = zip(*requests, strict=True)
    config, cache, width = get_current_vllm_config(), indexer.k_cache, _count_pages(requests)
    blocks = torch.randperm(len(requests) * width, generator=torch.Generator(), device="cpu")
    starts, seq_lens = (
        torch.tensor(values, dtype=torch.int32, device="cpu")
        for values in ([0, *accumulate(counts)], lengths)
    )
    common = CommonAttentionMetadata(
        query_start_loc=starts.to(device),
        query_start_loc_cpu=starts,
        seq_lens=seq_lens.to(device),
        seq_lens_cpu_upper_bound=seq_lens,
        num_reqs=len(requests),
        num_actual_tokens=sum(counts),
        max_query_len=max(counts),
        max_seq_len=max(lengths),
        block_table_tensor=blocks.view(-1, width).to(device, torch.int32),
        slot_mapping=torch.full((sum(counts),), -1, device=device),
    )
    spec = MLAAttentionSpec(
        block_size=PAGE, num_kv_heads=1, head_size=cache.head_dim, dtype=cache.dtype
    )
    kind = cache.get_attn_backend().get_builder_cls()
    return kind(spec, [cache.prefix], config, device, block_table_width=width).build(0, common)


def arguments(
    indexer: Any, requests: list[tuple[int, int]], device: torch.device
) -> dict[str, Any]:
    """As a layer passes them, on a cache of our own."""
    draw, head_dim = Normal(device, torch.float32), indexer.head_dim
    tokens, width = sum(count for count, _ in requests), _count_pages(requests)
    blocks = len(requests) * width
    options = {"topk_backend": indexer.indexer_op.topk_backend}
    if hasattr(indexer.indexer_op, "logits_dtype"):
        options["logits_dtype"] = indexer.indexer_op.logits_dtype
    return options | {
        "hidden_states": draw(tokens, 1),
        "k_cache_prefix": indexer.k_cache.prefix,
        "kv_cache": random_pages(draw, blocks, PAGE, head_dim),
        "q_quant": random_codes(draw, tokens, indexer.n_head, head_dim),
        "q_scale": None,
        "k": None,
        "weights": draw(tokens, indexer.n_head),
        "quant_block_size": indexer.quant_block_size,
        "scale_fmt": indexer.scale_fmt,
        "topk_tokens": indexer.topk_tokens,
        "head_dim": head_dim,
        "max_model_len": width * PAGE,
        "total_seq_lens": blocks * PAGE,
        "topk_indices_buffer": torch.full(
            (tokens, indexer.topk_tokens), -1, dtype=torch.int32, device=device
        ),
        "skip_k_cache_insert": True,
        "use_pcp": False,
        "pcp_shard_decode_requests": False,
        "dense_mha_metadata_layer_name": "",
        "skip_topk_buffer_clear": True,
    }


def _count_pages(requests: list[tuple[int, int]]) -> int:
    return -(-max(length for _, length in requests) // PAGE)
