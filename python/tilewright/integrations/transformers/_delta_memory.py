"""What transformers' cache holds for one linear attention, as the pools that our ops update."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright.integrations._obstacles import in_a_graph

HISTORY = 3  # of the four raw inputs in the cache, those that any convolution reads again


class Memory:
    """`cache` may be None. Its states are [B, HV, K, V], and those that we make lie K first."""

    def __init__(self, cache: Any, index: int) -> None:
        self._cache, self._index = cache, index
        own: Any = None
        if cache is not None:
            own = cache.layers[index]
        self.resumes = cache is not None and cache.has_previous_state(index, state_idx=0)
        self.tensors: tuple[Tensor, ...] = ()
        if self.resumes:
            self.tensors = own.conv_states[0], own.recurrent_states[0]
        self.records = cache is not None and own.record_past
        # For a rollback, the cache may want the state after each of a call's last tokens.
        self.wanted = getattr(own, "recurrent_states_to_keep", 0) if self.records else 0

    def obstacle(self, batch: int, is_packed: bool) -> str | None:
        if is_packed and (self.resumes or self.wanted):
            return "its packed batch continues from a cache, or may be rolled back"
        if any(tensor is None or len(tensor) != batch for tensor in self.tensors):
            return "its cache is of another batch"
        return None

    def in_place(self, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
        """The cache's own tensors, if a step can update them. It may give the cache new states."""
        if not self.resumes or self.records:
            return None
        inputs, states = self.tensors
        if inputs.dtype != dtype or states.dtype != torch.float32:
            return None
        if states.stride(2) != 1:  # as after each reorder of beams
            if in_a_graph(states):
                return None
            states = states.mT.contiguous().mT
            self._cache.layers[self._index].recurrent_states[0] = states
            self.tensors = inputs, states
        return inputs[..., -HISTORY:], states.mT

    def note_step_in_place(self) -> None:
        if hasattr(self._cache, "increase_count"):
            self._cache.increase_count(self._index, 0)
        self._cache.update_recurrent_state(self.tensors[1], self._index)  # a copy onto itself

    def copies(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """A cache that records may hold fewer inputs than a convolution reads."""
        inputs, states = self.tensors
        history = pad(inputs[..., -HISTORY:], (HISTORY, 0))[..., -HISTORY:].to(dtype)
        return history, states.mT.to(
            torch.float32, memory_format=torch.contiguous_format, copy=True
        )

    def store(self, qkv: Tensor, states: list[Tensor]) -> None:
        """`qkv` is the call's raw inputs [B, T, C], and the last of `states` follows them all."""
        if self._cache is not None:
            self._cache.update_conv_state(qkv.mT, self._index, conv_kernel_size=HISTORY + 1)
            kept = [state.mT for state in states]
            self._cache.update_recurrent_state(kept if len(kept) > 1 else kept[0], self._index)
