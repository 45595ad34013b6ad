"""An attention layer's two norms and its rotation, as one call of `qknorm_rope`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tilewright import QKNORM_ROPE_MAX_HEAD_DIM, qknorm_rope
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import Decline
from tilewright.integrations._obstacles import common_obstacle, hooked
from tilewright.integrations.transformers._rope_tables import RopeTables


class NormStyle(NamedTuple):
    eps_name: str
    weight_offset: float


PLAIN = NormStyle("variance_epsilon", weight_offset=0.0)
ZERO_CENTERED = NormStyle("eps", weight_offset=1.0)  # it multiplies by one plus its weight


class DeferredNorm:
    """Stands for `norm(heads)` on its way to the rotation. Nothing else can take it."""

    def __init__(self, layer: nn.Module, norm: str, projection: str, heads: Tensor) -> None:
        self.norm: Any = getattr(layer, norm)
        self.projection = getattr(layer, projection)
        self.heads = heads
        self.transposes: list[tuple[int, int]] = []

    def transpose(self, first: int, second: int) -> "DeferredNorm":
        self.transposes.append((first, second))
        return self

    def by_token(self) -> Tensor:
        """[B, T, heads, D]. The rotation takes the heads first: some models norm them that way."""
        return self.heads if self.transposes else self.heads.transpose(1, 2)

    def compute(self) -> Tensor:
        heads = self.norm(self.heads)
        for axes in self.transposes:
            heads = heads.transpose(*axes)
        return heads


@dataclass(eq=False)
class Rotation:
    """Stands in for `apply_rotary_pos_emb`, and hands that the calls which we cannot serve."""

    original: Callable[..., Any]
    norm_type: type
    style: NormStyle
    backend: str | None
    decline: Decline
    tables: RopeTables = field(default_factory=RopeTables)

    def __call__(
        self, q: DeferredNorm, k: DeferredNorm, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if args or kwargs:
            obstacle: str | None = f"its rotation is given {', '.join(kwargs) or 'more arguments'}"
        else:
            obstacle = self._module_obstacle(q, k) or self._tensor_obstacle(q, k, cos, sin)
        if obstacle:
            self.decline(obstacle)
            return self.original(q.compute(), k.compute(), cos, sin, *args, **kwargs)

        queries, keys = q.by_token(), k.by_token()
        batch, length = queries.shape[:2]
        queries, keys = queries.flatten(0, 1), keys.flatten(0, 1)
        qknorm_rope(
            queries,
            keys,
            q.norm.weight,
            k.norm.weight,
            *self.tables.get(q.norm, cos, sin, batch, length),
            is_neox=True,
            eps=self._eps(q),
            weight_offset=self.style.weight_offset,
            round_norm=True,
            backend=self.backend,
        )
        queries, keys = (heads.unflatten(0, (batch, length)) for heads in (queries, keys))
        return queries.transpose(1, 2), keys.transpose(1, 2)

    def _eps(self, deferred: DeferredNorm) -> float:
        return getattr(deferred.norm, self.style.eps_name)

    def _module_obstacle(self, q: DeferredNorm, k: DeferredNorm) -> str | None:
        if any(hooked(norm) or type(norm) is not self.norm_type for norm in (q.norm, k.norm)):
            return "its q_norm or k_norm is wrapped or hooked"
        if self._eps(q) != self._eps(k):
            return "q and k have different epsilons"
        if q.projection._forward_hooks or k.projection._forward_hooks:
            return "q_proj or k_proj has a hook, whose outputs we would overwrite"
        return None

    def _tensor_obstacle(
        self, q: DeferredNorm, k: DeferredNorm, cos: Tensor, sin: Tensor
    ) -> str | None:
        dtype, head_dim = q.heads.dtype, q.heads.shape[-1]
        weights = (q.norm.weight, k.norm.weight)
        if any(deferred.transposes not in ([], [(1, 2)]) for deferred in (q, k)):
            return "it lays out its heads in another way"
        if dtype not in HALF_DTYPES:
            return f"it runs in {dtype}, and qknorm_rope takes bf16 and fp16"
        if cos.dtype != dtype or any(w.dtype not in (dtype, torch.float32) for w in weights):
            return "it mixes dtypes, as under autocast to another dtype than its own"
        if head_dim % 2 or head_dim > QKNORM_ROPE_MAX_HEAD_DIM:
            return f"it has heads of {head_dim}"
        return common_obstacle(q.heads, k.heads, cos, sin, *weights)
