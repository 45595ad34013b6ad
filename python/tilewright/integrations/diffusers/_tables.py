"""A model's angles as `qknorm_rope` reads them, built once in a step for all its layers."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_HOOKS = "_tilewright_hooks"

Table = tuple[Tensor, list[Tensor]]  # cosines and sines, and the rows of each stream's tokens


class Tables:
    """Keeps nothing beyond a call of a watched model: a caller may refill its angles in place."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[object, Table]] | None = None

    def watch(self, model: nn.Module) -> None:
        if _HOOKS not in vars(model):
            vars(model)[_HOOKS] = [
                model.register_forward_pre_hook(self._begin),
                model.register_forward_hook(self._end, always_call=True),
            ]

    def of(self, angles: Any, cos: Tensor, sin: Tensor, batch: int, lengths: list[int]) -> Table:
        """`cos` and `sin` are views of `angles`, for streams of these lengths, end to end."""
        if torch.compiler.is_compiling() or (kept := self._kept) is None:
            return _build(cos, sin, batch, lengths)
        sources = [angles] if isinstance(angles, Tensor) else [*angles]
        key = (*map(id, sources), batch, *lengths)
        if key not in kept:  # holding the sources keeps their ids from being used again
            kept[key] = sources, _build(cos, sin, batch, lengths)
        return kept[key][1]

    def _begin(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._kept = {}

    def _end(self, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._kept = None


def unwatch(model: nn.Module) -> None:
    for hook in vars(model).pop(_HOOKS, ()):
        hook.remove()


def _build(cos: Tensor, sin: Tensor, batch: int, lengths: Sequence[int]) -> Table:
    rows = torch.arange(len(cos), device=cos.device)
    return torch.cat([cos, sin], dim=1).float(), [r.repeat(batch) for r in rows.split(lengths)]
