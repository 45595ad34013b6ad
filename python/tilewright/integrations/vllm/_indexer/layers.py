"""Puts our prolog and our selection into a loaded model's sparse attention."""

import importlib
import inspect
from types import ModuleType
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config

from tilewright.integrations._compatibility import Incompatible, require_signature
from tilewright.integrations._patches import Patches
from tilewright.integrations.vllm._limits import divided_context, off_hopper
from tilewright.integrations.vllm._linear import judging
from tilewright.integrations.vllm._report import report

_TOP_K, _PROLOG = "the indexer's top-k", "the indexer's prolog of few tokens"
_LAYER, _CALLER, _FUNCTION = (
    "DeepseekV32Attention",
    "_sparse_indexer_and_attn",
    "sparse_attn_indexer",
)


def adopt(model: nn.Module, patches: Patches) -> None:
    """Notes in each layer's `tilewright_indexer` why a part stays with vLLM, if it does."""
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if any(kind.__name__ == _LAYER for kind in type(layer).__mro__) and layer.indexer
    ]
    if not layers:
        return
    top_k = report.obstacle_to(_TOP_K, lambda: _replace_selection(layers[0], patches))
    prolog = (
        ("its top-k is vLLM's" if top_k else None)
        or _limit_of_prolog(layers)
        or report.obstacle_to(_PROLOG, lambda: _replace_prolog(layers, patches))
    )
    for layer in layers:
        vars(layer)["tilewright_indexer"] = {_TOP_K: top_k, _PROLOG: prolog}


def _replace_selection(layer: Any, patches: Patches) -> None:
    from tilewright.integrations.vllm._indexer.selection import Selection
    from tilewright.integrations.vllm._indexer.trial import require_same_selection

    device = layer.topk_indices_buffer.device
    if why := off_hopper(device) or divided_context():
        raise Incompatible(why)
    owner = _caller_of_selection(layer)
    current = getattr(owner, _FUNCTION)
    stand_in = current if isinstance(current, Selection) else Selection(current)
    require_same_selection(stand_in, layer.indexer, device)
    if stand_in is not current:
        patches.patch(owner, _FUNCTION, stand_in)


def _caller_of_selection(layer: Any) -> ModuleType:
    caller = inspect.unwrap(getattr(type(layer), _CALLER))
    if _FUNCTION not in caller.__code__.co_names:
        raise Incompatible(f"{type(layer).__name__} does not call {_FUNCTION}")
    return importlib.import_module(caller.__module__)


def _limit_of_prolog(layers: list[Any]) -> str | None:
    from tilewright.integrations.vllm._linear.eight_bit import BLOCK_FP8

    config = get_current_vllm_config()
    offload = config.offload_config
    if envs.VLLM_BATCH_INVARIANT:
        return "in batch-invariant mode, one kernel must serve any number of tokens"
    if config.lora_config:
        return "its projections may have adapters"
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "its weights may be offloaded"
    if config.parallel_config.use_sequence_parallel_moe:
        return "its tokens are divided among GPUs"
    if config.attention_config.hisparse_config:
        return "HiSparse keeps its cache"
    if any([*judging.parts(one.indexer.wq_b)] != [(BLOCK_FP8.name, None)] for one in layers):
        return "its wq_b is not a block-scaled fp8 product of ours"
    return None


def _replace_prolog(layers: list[Any], patches: Patches) -> None:
    from tilewright.integrations.vllm._indexer import prolog
    from tilewright.integrations.vllm._indexer.prolog_trial import require_same_prolog

    first, kind = layers[0], type(layers[0])
    if first.topk_indices_buffer.shape[1] != first.indexer.topk_tokens:
        raise Incompatible("its selections are padded, which we would not clear")
    if _CALLER not in patches.names:
        require_signature(kind.forward, ["self", "positions", "hidden_states"])
        patches.patch(kind, "forward", prolog.skipping_the_indexer(kind.forward))
        patches.patch(kind, _CALLER, prolog.after_our_prolog(getattr(kind, _CALLER)))
    prologs = [prolog.Prolog(layer) for layer in layers]
    require_same_prolog(first, prologs[0], getattr(_caller_of_selection(first), _FUNCTION))
    for layer, own in zip(layers, prologs, strict=True):
        vars(layer)[prolog.ATTRIBUTE] = own
