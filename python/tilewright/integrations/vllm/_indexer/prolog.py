"""Runs our prolog in a sparse attention layer, whose own kernels then do only MLA's work.

They do that in any layer with `skip_topk`, which reuses an earlier selection. So that flag is set
from the start of `forward` until the layer is about to select.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context

import tilewright
from tilewright.integrations._compatibility import named_parameters
from tilewright.integrations._indexer_weights import read_in_place
from tilewright.integrations.vllm._linear import judging

ATTRIBUTE = "tilewright_prolog"
# With more, vLLM's kernels for MLA hide its own prolog's work, and a step with ours is slower.
MOST_TOKENS = 32


class Prolog:
    """That of one layer."""

    def __init__(self, layer: Any) -> None:
        indexer = layer.indexer
        self._weights = read_in_place(indexer, _scales(indexer.wq_b), judging.BACKEND)
        kernel = judging.kernel_of(indexer.wq_b)
        self._power_of_two = getattr(kernel, "fallback", kernel).quant_fp8.use_ue8m0
        self.pending: tuple[Tensor, Tensor] | None = None  # a running layer's input and slots

    def run(self, layer: Any, x: Tensor, slots: Tensor, given: dict[str, Any]) -> dict[str, Tensor]:
        """Writes the keys, and returns the arguments that vLLM's kernels have left out."""
        indexer, (cos, sin) = layer.indexer, layer.indexer_rope_emb.cos_sin_cache.chunk(2, dim=1)
        codes, scales = tilewright.quantize_fp8(given["q_c"], power_of_two=self._power_of_two)
        q, _, weights = tilewright.indexer_prolog(
            *(x, codes, scales, cos, sin, slots, indexer.k_cache.kv_cache, None, self._weights),
            positions=given["positions"],
            eps=indexer.k_norm.eps,
            is_neox=not layer._index_rope_interleave,
            power_of_two=True,
        )
        return {"index_q_fp8": q, "index_weights_out": weights}


def skipping_the_indexer(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(forward)
    def wrapper(layer: Any, positions: Tensor, hidden_states: Tensor) -> Tensor:
        prolog = vars(layer).get(ATTRIBUTE)
        is_ours = prolog and not layer.skip_topk and len(positions) <= MOST_TOKENS
        slots = _slots(layer, len(positions)) if is_ours else None
        if prolog is None or slots is None or len(hidden_states) != len(slots):
            return forward(layer, positions, hidden_states)
        layer.skip_topk, prolog.pending = True, (hidden_states, slots)
        try:
            return forward(layer, positions, hidden_states)
        finally:
            layer.skip_topk, prolog.pending = False, None

    return wrapper


def after_our_prolog(select_and_attend: Callable[..., None]) -> Callable[..., None]:
    """A piecewise graph breaks within vLLM's method, and so holds our kernels."""
    names = named_parameters(select_and_attend)[1:]

    @wraps(select_and_attend)
    def wrapper(layer: Any, *args: Any, **kwargs: Any) -> None:
        prolog = vars(layer).get(ATTRIBUTE)
        if prolog is None or prolog.pending is None:
            return select_and_attend(layer, *args, **kwargs)
        layer.skip_topk = False
        given = dict(zip(names, args, strict=False)) | kwargs
        given |= prolog.run(layer, *prolog.pending, given)
        in_order = [given.pop(name) for name in names[: len(args)]]  # its decorators index them
        return select_and_attend(layer, *in_order, **given)

    return wrapper


def _scales(linear: Any) -> Tensor:
    """Only vLLM's own fp8 method keeps a checkpoint's name for them."""
    scales: Tensor | None = getattr(linear, "weight_scale_inv", None)
    return linear.weight_scale if scales is None else scales


def _slots(layer: Any, tokens: int) -> Tensor | None:
    """None in a dummy run, which must write no cache."""
    context = get_forward_context()
    slots: Tensor | None = context.slot_mapping.get(layer.indexer.k_cache.prefix)
    if context.attn_metadata is None or slots is None or len(slots) < tokens:
        return None
    return slots[:tokens]
