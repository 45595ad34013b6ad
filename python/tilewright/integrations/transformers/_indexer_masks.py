"""How releases of transformers tell an indexer what each query sees, and keep its keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.integrations._obstacles import in_a_graph

_HIDDEN = -9000  # callers hide keys by -1e4, which bf16 rounds up, or by anything lower


class Mask(ABC):
    """Of one call, whose arguments are `given` by name."""

    def __init__(self, lookup: Callable[[str], Any], layer: Any, given: dict[str, Any]) -> None:
        self._lookup, self._layer, self._given = lookup, layer, given
        self._mask, self._rows = given.get("attention_mask"), given["hidden_states"].shape[1]
        self._cache = given.get("cache", given.get("past_key_values"))

    @staticmethod
    @abstractmethod
    def make(is_real: Tensor, rows: int) -> Tensor:
        """The mask of a causal call whose queries are the last `rows` of these keys."""

    @abstractmethod
    def obstacle(self) -> str | None:
        """Why it is not causal, with some keys hidden from all queries, if it may not be."""

    @abstractmethod
    def all_keys(self, new: Tensor) -> tuple[Tensor, Tensor]:
        """Caches the `new` keys. Returns all up to the last query's, and which are real."""

    @abstractmethod
    def result(self, chosen: Tensor, is_real: Tensor) -> Tensor:
        """What transformers returns for these places among `all_keys`, which end in -1."""


class DenseMask(Mask):
    """[batch, queries, keys]: True, or 0, where a query sees a key."""

    def __init__(self, lookup: Callable[[str], Any], layer: Any, given: dict[str, Any]) -> None:
        """With no padding, 5.16 gives no mask, and a query sees the keys up to its position."""
        super().__init__(lookup, layer, given)
        positions, cache = given.get("position_ids"), self._cache
        if self._mask is None and positions is not None and not in_a_graph(positions):
            length = self._rows if cache is None else int(cache.get_seq_length(layer.layer_idx))
            self._mask = torch.arange(length, device=positions.device) <= positions[:, :, None]

    @staticmethod
    def make(is_real: Tensor, rows: int) -> Tensor:
        places = torch.arange(is_real.shape[1], device=is_real.device)
        return is_real[:, None] & (places <= places[-rows:, None])

    def obstacle(self) -> str | None:
        if self._mask is None:
            return "it has no mask"
        if in_a_graph(self._mask):
            return None if self._rows == 1 else "a graph cannot read the mask of several tokens"
        if self._mask.is_floating_point() and (self._seen(self._mask) & (self._mask != 0)).any():
            return "its mask adds to scores"
        if self._rows == 1:
            return None
        seen, length = self._seen(self._mask), self._length()
        causal = self.make(seen[:, -1, :length], self._rows)
        if seen[..., length:].any() or not torch.equal(seen[..., :length], causal):
            return "its mask is more than causal and padded"
        return None

    def all_keys(self, new: Tensor) -> tuple[Tensor, Tensor]:
        assert self._mask is not None
        if self._cache is not None:
            new = self._cache.update_indexer(new, self._layer.layer_idx)
        length = self._length()
        return new[:, :length], self._seen(self._mask[:, -1, :length]).expand(len(new), -1)

    def result(self, chosen: Tensor, is_real: Tensor) -> Tensor:
        """A row with -1 has every key up to its own. The next ones fill it, as in transformers.

        5.16 relies on that: under a boolean mask, it shows attention each key that is left out.
        """
        places = torch.arange(chosen.shape[-1], dtype=chosen.dtype, device=chosen.device)
        return chosen.where(chosen >= 0, places)

    def _length(self) -> int:
        """A static cache has room past its keys. The mask of a lone query hides that."""
        assert self._mask is not None
        layer = self._layer.layer_idx
        if self._rows > 1 and self._cache is not None and self._cache.layers[layer].is_compileable:
            return int(self._cache.get_seq_length(layer))
        return int(self._mask.shape[-1])

    @staticmethod
    def _seen(mask: Tensor) -> Tensor:
        return mask if mask.dtype == torch.bool else mask > _HIDDEN


class Counts(Mask):
    """[batch, keys + 1]: the real tokens so far. Only those are cached.

    The last count is the last query's. A static cache's spare room comes first, below 0.
    """

    @staticmethod
    def make(is_real: Tensor, rows: int) -> Tensor:
        return torch.nn.functional.pad(is_real.cumsum(1), (1, 0))

    def obstacle(self) -> str | None:
        return None if self._mask is not None and self._mask.ndim == 2 else "its batch is packed"

    def all_keys(self, new: Tensor) -> tuple[Tensor, Tensor]:
        counts, layer = self._mask, self._layer.layer_idx
        assert counts is not None
        keys = self._lookup("prepare_indexer_keys")(new, counts)
        if self._cache is not None:
            keys = self._cache.update_compressed_states(keys, layer, counts, self._rows)
        places = (counts[:, 1:] - 1).clamp_min(0)
        is_real = (counts.diff(dim=1) > 0) & (counts[:, 1:] > 0)
        return keys.take_along_dim(places[..., None], dim=1), is_real

    def result(self, chosen: Tensor, is_real: Tensor) -> Tensor:
        assert self._mask is not None
        found = is_real.gather(1, chosen.clamp_min(0).flatten(1).long()).view(chosen.shape)
        wanted = found & (chosen >= 0) & is_real[:, -self._rows :, None]
        chosen = (chosen + self._mask[0, 0].int()).where(wanted, -1)
        missing = self._layer.index_topk - chosen.shape[-1]
        return torch.nn.functional.pad(chosen, (0, missing), value=-1)
