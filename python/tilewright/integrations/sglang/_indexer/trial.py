"""Compares our selection and our prolog with SGLang's, on small caches of our own."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.kernels.ops.attention.dsv4 import topk
from sglang.srt.layers.attention.dsa.dsa_indexer_metadata import DSAIndexerMetadata
from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from torch import Tensor

from tilewright.integrations import _indexer_trial
from tilewright.integrations._compatibility import named_parameters, require_signature
from tilewright.integrations._trial import Normal, altered, require_close
from tilewright.integrations.sglang._indexer import prolog, selection
from tilewright.integrations.sglang._indexer.selection import PAGE

_TOKENS = 40


def require_same_keys(layer: Any) -> None:
    """One decode has more keys than it selects, and the other fewer."""
    for method in selection.METHODS:
        require_signature(getattr(type(layer), method.__name__), named_parameters(method))
    device, lengths = next(layer.parameters()).device, [2 * layer.index_topk + 3, 9]
    draw, width = Normal(device, torch.float32), -(-lengths[0] // PAGE)
    pages = _indexer_trial.random_pages(draw, 2 * width, PAGE, layer.head_dim).flatten(1)
    q = _indexer_trial.random_codes(draw, 2, layer.n_heads, layer.head_dim)
    table = draw(2 * width).argsort().int().view(2, width)
    metadata = _describe(table, table.new_tensor(lengths))
    batch = SimpleNamespace(forward_mode=ForwardMode.DECODE)
    arguments = batch, layer.layer_id, q, draw(2, layer.n_heads, 1), metadata

    ours = altered(layer)
    selection.serve(ours)
    with _with_keys(pages):
        _indexer_trial.require_same_keys(
            *(one._get_topk_paged(*arguments) for one in (ours, layer))
        )


def _describe(table: Tensor, lengths: Tensor) -> Any:
    """A field that SGLang reads and we do not know fails the trial."""
    batch = SimpleNamespace(
        page_size=PAGE,
        real_page_table=table,
        cache_seqlens_int32=lengths,
        dsa_seqlens_expanded=lengths,
        dsa_extend_seq_lens_list=[1] * len(lengths),
        cu_seqlens_q=lengths.new_tensor(range(len(lengths) + 1)),
        topk_v2_plan=topk.plan_topk_v2(lengths),
        topk_indices_offset=None,
        indexer_logical_page_table=None,
        shard_q_bounds=None,
        prefill_cp_sharded=False,
    )
    return DSAIndexerMetadata(batch, TopkTransformMethod.PAGED)


def require_same_prolog(layer: Any) -> None:
    """On the layer's own weights, and a page of ours."""
    theirs = type(layer)._fused_q_prepare_and_store
    require_signature(theirs, named_parameters(prolog.prepare))
    ours = altered(layer)
    prolog.serve(ours)
    for what, *pair in zip(
        ("weighted query", "cached key"), *map(_run_prolog, (ours, layer)), strict=True
    ):
        require_close(f"a {what}", *pair, rounded_to_fp8=True)


def _run_prolog(layer: Any) -> tuple[Tensor, Tensor]:
    weight, head_dim = layer.wk_weights_proj.weight, layer.head_dim
    normal = Normal(weight.device, weight.dtype)
    x, q_lora = normal(_TOKENS, layer.hidden_size), normal(_TOKENS, layer.q_lora_rank)
    slots = normal(PAGE, dtype=torch.float32).argsort()[:_TOKENS]
    positions = slots * (len(layer._indexer_cos_sin_cache) - 1) // PAGE
    page = x.new_zeros(1, PAGE * (head_dim + 4), dtype=torch.uint8)
    with _with_keys(page):
        arguments = x, q_lora, positions, SimpleNamespace(out_cache_loc=slots), layer.layer_id, None
        q, weights = layer._fused_q_prepare_and_store(*arguments, enable_dual_stream=False)
    return q.float() * weights, _indexer_trial.keys_in(page, head_dim)


def _with_keys(pages: Tensor) -> Any:
    pool = SimpleNamespace(index_page_size=PAGE, get_index_k_with_scale_buffer=lambda **_: pages)
    return forward_context(ForwardContext(SimpleNamespace(token_to_kv_pool=pool)))
