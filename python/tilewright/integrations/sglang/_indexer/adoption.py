"""Decides which indexers we serve."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_exec, get_parallel, get_spec
from torch import nn

from tilewright.integrations._patches import Patches
from tilewright.integrations._report import Part
from tilewright.integrations._trial import Trials
from tilewright.integrations.sglang import _layers
from tilewright.integrations.sglang._report import report

_TOP_K, _PROLOG = "the indexer's top-k", "the indexer's prolog"
_HEAD_DIM, _MOST_HEADS = 128, 64


def adopt(model: nn.Module, patches: Patches) -> Iterator[Part]:
    trials = Trials(report)
    for layer, _ in _layers.find(model, {"Indexer._get_topk_paged": None}):
        from tilewright.integrations.sglang._indexer import prolog, selection, trial

        kind, common = (layer.n_heads, layer.index_topk), _obstacle(layer)
        same_keys = partial(trial.require_same_keys, layer)
        why = common or trials.obstacle(_TOP_K, kind, same_keys)
        if not why:
            selection.serve(layer)
        yield _TOP_K, why

        why = common or prolog.obstacle(layer)
        why = why or trials.obstacle(_PROLOG, kind, partial(trial.require_same_prolog, layer))
        if not why:
            prolog.serve(layer)
        yield _PROLOG, why


def _obstacle(layer: Any) -> str | None:
    flags = get_exec().kernel
    if why := _layers.obstacle(next(layer.parameters()).device):
        return why
    chosen = {flags.dsa_topk_backend, get_spec().speculative_dsa_topk_backend} != {"sgl-kernel"}
    if chosen or flags.dsa_paged_mqa_logits_backend != "auto" or layer.sampled_prefill_topk:
        return "you chose its kernels"
    if type(layer).__name__ != "Indexer" or layer.fp4_index_k:
        return f"it is a {type(layer).__name__} with keys of its own kind"
    if layer.head_dim != _HEAD_DIM or layer.n_heads > _MOST_HEADS:
        return f"it has more than {_MOST_HEADS} heads, or they are not of {_HEAD_DIM} values"
    if layer.num_init_tokens or layer.num_local_tokens or layer.linear_gate is not None:
        return "it always keeps some keys, or gates its heads"
    if layer.dsa_enable_prefill_cp or get_parallel().dcp_enabled or layer.tp_split_min_rows:
        return "ranks share its work"
    if layer.logits_with_pp_recv:
        return "it leaves an SM free for the pipeline"
    return None
