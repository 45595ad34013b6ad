"""Runs a layer as far as its selection, with our prolog and with vLLM's, on caches of our own."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import ForwardContext, override_forward_context

from tilewright.integrations._indexer_trial import keys_in
from tilewright.integrations._patches import Patches
from tilewright.integrations._trial import Normal, require_close
from tilewright.integrations.vllm._indexer.prolog import ATTRIBUTE, MOST_TOKENS, Prolog
from tilewright.integrations.vllm._indexer.selection import Selection
from tilewright.integrations.vllm._indexer.trial import PAGE

_TOKENS = MOST_TOKENS  # for under 32, vLLM would spend minutes compiling FlashInfer's GEMM
_MLA_ENTRY = 1024  # has room for a token in any of its formats


class _Selecting(Exception):
    """Ends the layer's run."""


def require_same_prolog(layer: Any, prolog: Prolog, stand_in: Selection) -> None:
    ours, theirs = (_run(layer, one, stand_in) for one in (prolog, None))
    for what in ours:
        require_close(what, ours[what], theirs[what], rounded_to_fp8=True)


@torch.no_grad()
def _run(layer: Any, prolog: Prolog | None, stand_in: Selection) -> dict[str, Tensor]:
    cache, weight = layer.indexer.k_cache, layer.indexer.wk_weights_proj.weight
    x = Normal(weight.device, weight.dtype)(_TOKENS, weight.shape[1])
    order = torch.randperm(PAGE, generator=torch.Generator(), device="cpu")[:_TOKENS].to(x.device)
    positions = order * (len(layer.indexer_rope_emb.cos_sin_cache) - 1) // PAGE
    slots = dict.fromkeys([layer.layer_name, cache.prefix], order)
    page = x.new_zeros(1, PAGE, cache.head_dim, dtype=cache.dtype)
    mla_dtype = x.dtype if layer.kv_cache_dtype in ("auto", "bfloat16") else torch.uint8
    given: dict[str, Any] = {}

    def record(arguments: dict[str, Any]) -> None:
        given.update(arguments)
        raise _Selecting

    context = ForwardContext({layer.layer_name: layer}, dict.fromkeys(slots), slots)
    with Patches() as patches, override_forward_context(context), suppress(_Selecting):
        patches.patch(layer, ATTRIBUTE, prolog)
        patches.patch(layer, "kv_cache", x.new_zeros(1, PAGE, _MLA_ENTRY, dtype=mla_dtype))
        patches.patch(cache, "kv_cache", page)
        patches.patch(stand_in, "serve", record)
        layer(positions, x)
    return {
        "a weighted query": given["q_quant"].float() * given["weights"][:, :, None],
        "a cached key": keys_in(page, layer.indexer.head_dim),
    }
