"""Puts our selection where a loaded model's sparse attention calls vLLM's.

The prolog stays vLLM's, whose kernels for it also do MLA's norms and RoPE.
"""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations.vllm._report import report

PART = "the indexer's top-k"
_LAYER, _CALLER, _FUNCTION = (
    "DeepseekV32Attention",
    "_sparse_indexer_and_attn",
    "sparse_attn_indexer",
)


def adopt(model: nn.Module, patch: Callable[[object, str, object], None]) -> None:
    """Notes in each layer's `tilewright_indexer` why it stays with vLLM, if it does."""
    layers = [
        layer
        for layer in model.modules()
        if any(kind.__name__ == _LAYER for kind in type(layer).__mro__) and layer.indexer
    ]
    if layers:  # they are alike
        why = report.obstacle_to(PART, lambda: _replace(layers[0], patch))
        for layer in layers:
            vars(layer)["tilewright_indexer"] = {PART: why}


def _replace(layer: Any, patch: Callable[[object, str, object], None]) -> None:
    from vllm.config import get_current_vllm_config

    from tilewright.integrations.vllm._indexer.selection import Selection
    from tilewright.integrations.vllm._indexer.trial import require_same_selection

    device, parallel = layer.topk_indices_buffer.device, get_current_vllm_config().parallel_config
    if device.type == "cuda" and torch.cuda.get_device_capability(device) != (9, 0):
        raise Incompatible("nothing shows our kernels to beat its own off Hopper")
    if max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1:
        raise Incompatible("its context is divided among GPUs")
    caller = inspect.unwrap(getattr(type(layer), _CALLER))
    if _FUNCTION not in caller.__code__.co_names:
        raise Incompatible(f"{type(layer).__name__} does not call {_FUNCTION}")
    owner = importlib.import_module(caller.__module__)
    current = getattr(owner, _FUNCTION)
    stand_in = current if isinstance(current, Selection) else Selection(current)
    require_same_selection(stand_in, layer.indexer, device)
    if stand_in is not current:
        patch(owner, _FUNCTION, stand_in)
