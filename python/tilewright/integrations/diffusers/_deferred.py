"""Shows a processor its layer with norms that wait for the rotation, to be fused with it."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Each norm, and the projections whose outputs it may be given.
NORMS = {
    "norm_q": ("to_q", "to_qkv"),
    "norm_k": ("to_k", "to_qkv"),
    "norm_added_q": ("add_q_proj", "to_added_qkv"),
    "norm_added_k": ("add_k_proj", "to_added_qkv"),
}


class Stream(NamedTuple):
    """The queries or the keys of the text, of the image, or of both."""

    norm: Any
    projections: list[nn.Module]
    heads: Tensor  # [B, T, heads, D]


class DeferredNorm:
    """Stands for the normalised streams, joined along their tokens."""

    def __init__(self, streams: list[Stream]) -> None:
        self.streams = streams

    def compute(self) -> Tensor:
        return join([stream.norm(stream.heads) for stream in self.streams])

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.cat or kwargs != {"dim": 1}:
            return NotImplemented
        return cls([stream for part in args[0] for stream in part.streams])


class DeferringLayer:
    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._layer, name)
        return partial(self._defer, name) if name in NORMS and value is not None else value

    def _defer(self, norm: str, heads: Tensor) -> DeferredNorm:
        children: Any = self._layer._modules
        projections = [children[name] for name in NORMS[norm] if name in children]
        return DeferredNorm([Stream(children[norm], projections, heads)])


def join(streams: list[Tensor]) -> Tensor:
    return streams[0] if len(streams) == 1 else torch.cat(streams, dim=1)
