"""The methods of a punica wrapper that we serve. This needs no vLLM until it is mixed into one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewright import (
    LORA_MAX_RANK,
    LoraPlan,
    MoeLoraPlan,
    lora_apply,
    lora_expand,
    lora_linear,
    lora_shrink,
)
from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Incompatible
from tilewright.integrations.vllm._lora.ranks import ranks_of
from tilewright.integrations.vllm._transfer import to_device

_PlatformWrapper: Any = object  # for mypy, which cannot know the other base
Weights = Sequence[Tensor]

# The wrapper's tensors that have a value for each token, by their place in its `indices_len`.
PER_TOKEN = {0: "_token_lora_indices", 3: "_embeddings_indices"}
_SORTS = ("token_mapping_meta", "prompt_mapping_meta")


class _SkippedSort:
    """Stands in for vLLM's sort of the tokens, which syncs. It has no results to go stale."""

    def prepare_tensors(self, token_lora_mapping: Tensor) -> None:
        pass


class Punica(_PlatformWrapper):  # type: ignore[misc]
    """Goes ahead of the platform's own wrapper among the bases of a class.

    Names and order of arguments are vLLM's. Its layers spell `add_inputs` as `add_input` too.
    """

    backend: str | None = None
    linear_backend = "cuda"  # nothing shows the GEMMs of our others to beat torch's
    idle = False  # whether the step has no adapter

    def __init__(
        self,
        max_num_batched_tokens: int,
        max_batches: int,
        device: torch.device | str,
        **kwargs: Any,
    ) -> None:
        super().__init__(max_num_batched_tokens, max_batches, device, **kwargs)
        sizes = (kwargs["lora_config"].max_loras, max_num_batched_tokens)
        # vLLM runs more rows than it maps, to fill a CUDA graph, or fewer, in a drafter.
        self._by_token = LoraPlan(*sizes, device, elastic=True)
        self._by_sample = LoraPlan(*sizes, device, elastic=True)
        self._by_expert: dict[tuple[int, int, int], MoeLoraPlan] = {}
        # Each token's slot, and -1 past the mapping. It is kept up only for layers of experts.
        with torch.inference_mode(False):
            self.padded_ids = torch.full(sizes[1:], -1, dtype=torch.int32, device=device)
        self._mapped = 0
        self._shared = False
        self._sorts = {name: getattr(self, name) for name in _SORTS if hasattr(self, name)}
        for name in self._sorts:
            setattr(self, name, _SkippedSort())

    def share_with_vllm(self) -> None:
        """From the next update on, also prepare all that vLLM's own kernels need."""
        self._shared = True
        for name, sort in self._sorts.items():
            setattr(self, name, sort)

    def plan_for_experts(self, experts: int, top_k: int, senders: int) -> MoeLoraPlan:
        """Layers run one after another, so those of a size share a plan."""
        key, dense = (experts, top_k, senders), self._by_token
        if key not in self._by_expert:
            sizes = dense.max_loras, experts, senders * dense.max_tokens, top_k
            self._by_expert[key] = MoeLoraPlan(*sizes, self.padded_ids.device, elastic=True)
        return self._by_expert[key]

    def update_metadata(self, mapping: Any, *args: Any, **kwargs: Any) -> None:
        # An id names an adapter and not its slot. They start at 1.
        ids, places = np.unique(np.fromiter(mapping.index_mapping, np.int64), return_inverse=True)
        if self._shared:
            super().update_metadata(mapping, *args, **kwargs)
        else:
            # vLLM looks tokens up one by one in Python, so it gets a single token of each adapter.
            brief = replace(mapping, index_mapping=ids.tolist(), is_prefill=False)
            super().update_metadata(brief, *args, **kwargs)
            self._spread(to_device(places, self._token_lora_indices.device))
        # Only the language model has other graphs for steps with no adapter.
        self.idle = mapping.type.name == "LANGUAGE" and not (ids > 0).any()
        self._route(self.token_lora_indices)
        self._by_sample.update(self.sampler_indices, idle=self.idle, backend=self.backend)

    @contextmanager
    def only_tokens(self, tokens: Tensor) -> Iterator[None]:
        """While it lasts, row i of a layer's input is token `tokens[i]` of the step, ascending."""
        ids = self.token_lora_indices
        if len(tokens) == len(ids) or self.idle:
            yield
            return
        self._route(ids[tokens])
        try:
            yield
        finally:
            self._route(ids)  # vLLM skips a mapping that repeats

    def _route(self, ids: Tensor) -> None:
        self._by_token.update(ids, idle=self.idle, backend=self.backend)
        if self._by_expert:
            self.padded_ids[: len(ids)] = ids
            if len(ids) < self._mapped:
                self.padded_ids[len(ids) : self._mapped].fill_(-1)
            self._mapped = len(ids)

    def _spread(self, places: Tensor) -> None:
        """Give each token the values that vLLM has found for its adapter."""
        for place, name in PER_TOKEN.items():
            values = getattr(self, name)
            values[: len(places)] = values.index_select(0, places)
            self.indices_len[place] = len(places)

    def linear(
        self, x: Tensor, weight: Tensor, a: Weights, b: Weights, bias: Tensor | None
    ) -> Tensor:
        """A plain linear layer and `add_lora_linear` in one. vLLM has no such method."""
        plan, ranks = self._by_token, ranks_of(b)
        return lora_linear(x, weight, a, b, plan, bias=bias, ranks=ranks, backend=self.backend)

    def require_linear(self, weight: Tensor, a: Weights, b: Weights) -> None:
        """Raises `Incompatible` unless `linear_backend` serves such a layer."""
        plan = LoraPlan(self._by_token.max_loras, 1, weight.device, elastic=True)
        try:
            x = weight.new_zeros(1, weight.shape[1])
            lora_linear(x, weight, a, b, plan, backend=self.linear_backend)
        except ValueError as error:
            raise Incompatible(str(error)) from error

    def add_shrink(self, y: Tensor, x: Tensor, lora_a_stacked: Weights, scale: float) -> None:
        if lora_a_stacked[0].shape[-2] > LORA_MAX_RANK:  # a classifier's labels come as a rank
            super().add_shrink(y, x, lora_a_stacked, scale)
        else:
            lora_shrink(_rows(x), lora_a_stacked, y, self._by_token, scale, backend=self.backend)

    def add_expand(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Weights,
        output_slices: tuple[int, ...],
        offset_start: int = 0,
        add_inputs: bool = True,
        *,
        add_input: bool = True,
    ) -> None:
        _require_widths("add_expand", lora_b_stacked, output_slices)
        accumulate = add_inputs and add_input
        self._expand(self._by_token, x, lora_b_stacked, _rows(y), offset_start, accumulate)

    def add_lora_embedding(
        self,
        y: Tensor,
        x: Tensor,
        lora_b_stacked: Tensor,
        add_inputs: bool = True,
        *,
        add_input: bool = True,
    ) -> None:
        self._expand(self._by_token, x[None], [lora_b_stacked], y, 0, add_inputs and add_input)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        lora_a_stacked: Weights,
        lora_b_stacked: Weights,
        scale: float,
        output_slices: tuple[int, ...],
        *,
        add_inputs: bool = True,
    ) -> None:
        _require_widths("add_lora_linear", lora_b_stacked, output_slices)
        self._apply(self._by_token, x, lora_a_stacked, lora_b_stacked, y, scale, add_inputs)

    def add_lora_logits(
        self, y: Tensor, x: Tensor, lora_a_stacked: Tensor, lora_b_stacked: Tensor, scale: float
    ) -> None:
        self._apply(self._by_sample, x, [lora_a_stacked], [lora_b_stacked], y, scale, True)

    def _apply(
        self,
        plan: LoraPlan,
        x: Tensor,
        a: Weights,
        b: Weights,
        y: Tensor,
        scale: float,
        add: bool,
    ) -> None:
        x, y, dtype = _rows(x), _rows(y), a[0].dtype
        if x.dtype != dtype:  # even a `to` that does nothing is slow
            x = x.to(dtype)
        if add and y.dtype == dtype:
            lora_apply(x, a, b, y, plan, scale, ranks=ranks_of(b), backend=self.backend)
        else:
            hidden = x.new_empty(len(a), x.shape[0], a[0].shape[-2], dtype=torch.float32)
            lora_shrink(x, a, hidden, plan, scale, backend=self.backend)
            self._expand(plan, hidden, b, y, 0, add)

    def _expand(
        self, plan: LoraPlan, hidden: Tensor, b: Weights, y: Tensor, offset: int, add: bool
    ) -> None:
        if y.dtype == b[0].dtype:
            lora_expand(hidden, b, y, plan, offset, add, ranks=ranks_of(b), backend=self.backend)
            return
        # As with fp32 logits: only the update passes through the adapters' dtype.
        y = y[:, offset : offset + sum(weights.shape[-2] for weights in b)]
        update = torch.zeros_like(y, dtype=b[0].dtype) if add else y.to(b[0].dtype)
        self._expand(plan, hidden, b, update, 0, add)
        (y.add_ if add else y.copy_)(update)


def _require_widths(method: str, b: Weights, output_slices: Sequence[int]) -> None:
    widths = [weights.shape[-2] for weights in b]
    if widths != list(output_slices):
        Checker(method).wrong_value("output_slices", f"the widths of b, {widths}", output_slices)


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.view(-1, tensor.shape[-1])
