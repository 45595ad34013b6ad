"""The methods of a punica wrapper that we serve. This needs no vLLM until it is mixed into one."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.integrations.vllm._ranks import ranks_of
from tilewright.integrations.vllm._routing import Routing
from tilewright.lora._validate import MAX_RANK

if TYPE_CHECKING:
    _PlatformWrapper = Any
else:
    _PlatformWrapper = object

_Weights = Sequence[Tensor]

_log = logging.getLogger("vllm.tilewright")


class Punica(_PlatformWrapper):  # type: ignore[misc]
    """Goes ahead of the platform's own wrapper among the bases of a class.

    That one keeps its metadata, since it still serves MoE layers and replaced classifiers, and any
    call whose tensors differ in dtype. Names and order of arguments are vLLM's.
    """

    backend: str | None = None

    def __init__(
        self,
        max_num_batched_tokens: int,
        max_batches: int,
        device: torch.device | str,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device, **kwargs)
        sizes = (kwargs["lora_config"].max_loras, max_num_batched_tokens)
        self._by_token = Routing(*sizes, device, self.backend)
        self._by_sample = Routing(*sizes, device, self.backend)
        self._noted: set[str] = set()

    def update_metadata(self, mapping: Any, *args: Any, **kwargs: Any) -> None:
        super().update_metadata(mapping, *args, **kwargs)
        tokens, samples = mapping.index_mapping, mapping.prompt_mapping
        self._by_token.update(self.token_lora_indices, any_adapter=_any_adapter(tokens))
        self._by_sample.update(self.sampler_indices, any_adapter=_any_adapter(samples))

    def add_shrink(
        self, y: Tensor, x: Tensor, lora_a_stacked: _Weights, scale: float, **kwargs: Any
    ) -> None:
        fits = lora_a_stacked[0].shape[-2] <= MAX_RANK  # a token classifier's labels come as a rank
        if fits and isinstance(y, Tensor) and self._serves("add_shrink", x, lora_a_stacked[0]):
            self._by_token.shrink(_rows(x), lora_a_stacked, y, scale)
        else:
            super().add_shrink(y, x, lora_a_stacked, scale, **kwargs)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: _Weights,
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        b = lora_b_stacked
        if isinstance(x, Tensor) and self._serves("add_expand", y, b[0]):
            self._by_token.expand(x, b, _rows(y), offset_start, add_inputs, ranks_of(b))
        else:
            super().add_expand(y, x, b, output_slices, offset_start, add_inputs, **kwargs)

    def add_lora_embedding(
        self, y: Tensor, x: Tensor, lora_b_stacked: Tensor, add_inputs: bool = True, **kwargs: Any
    ) -> None:
        b = [lora_b_stacked]
        if self._serves("add_lora_embedding", y, x, b[0]):
            self._by_token.expand(x[None], b, y, 0, add_inputs, ranks_of(b))
        else:
            super().add_lora_embedding(y, x, lora_b_stacked, add_inputs, **kwargs)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: _Weights,
        lora_b_stacked: _Weights,
        scale: float,
        output_slices: tuple[int, ...],
        **kwargs: Any,
    ) -> None:
        a, b = lora_a_stacked, lora_b_stacked
        if not self._serves("add_lora_linear", y, x, a[0], b[0]):
            super().add_lora_linear(y, x, a, b, scale, output_slices, **kwargs)
        elif kwargs.get("add_inputs", True):
            self._by_token.apply(_rows(x), a, b, _rows(y), scale, ranks_of(b))
        else:
            x = _rows(x)
            hidden = x.new_empty(len(a), x.shape[0], a[0].shape[-2], dtype=torch.float32)
            self._by_token.shrink(x, a, hidden, scale)
            self._by_token.expand(hidden, b, _rows(y), 0, False, ranks_of(b))

    def add_lora_logits(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Tensor,
        lora_b_stacked: Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        a, b = [lora_a_stacked], [lora_b_stacked]
        if self._serves("add_lora_logits", y, x, a[0], b[0]):
            self._by_sample.apply(_rows(x), a, b, _rows(y), scale, ranks_of(b))
        else:
            super().add_lora_logits(y, x, lora_a_stacked, lora_b_stacked, scale, **kwargs)

    def _serves(self, method: str, first: Tensor, *others: Tensor) -> bool:
        for other in others:
            if other.dtype != first.dtype:
                if not torch.compiler.is_compiling() and method not in self._noted:
                    self._noted.add(method)
                    _log.warning("left to vLLM: %s on %s with %s", method, first.dtype, other.dtype)
                return False
        return True


def _any_adapter(lora_ids: Sequence[int]) -> bool:
    """These are ids and not slots: they start at 1."""
    return any(lora_id > 0 for lora_id in lora_ids)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.view(-1, tensor.shape[-1])
