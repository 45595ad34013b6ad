"""A deferred norm and its rotation, as one call of `qknorm_rope` for each stream."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright import QKNORM_ROPE_MAX_HEAD_DIM, qknorm_rope
from tilewright._runtime.checks import HALF_DTYPES
from tilewright.integrations._compatibility import Decline
from tilewright.integrations._obstacles import common_obstacle, hooked
from tilewright.integrations.diffusers._deferred import DeferredNorm, Stream, join
from tilewright.integrations.diffusers._families import Family
from tilewright.integrations.diffusers._tables import Tables


@dataclass(eq=False)
class Rotation:
    """Stands in for the family's function, and hands that the calls which we cannot serve."""

    original: Callable[..., Tensor]
    family: Family
    norm_type: Any
    tables: Tables
    backend: str | None
    decline: Decline

    def __call__(self, x: DeferredNorm | Tensor, angles: Any, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(x, DeferredNorm):
            self.decline("it rotates heads that have no norm")
            return self.original(x, angles, *args, **kwargs)
        if args or kwargs != self.family.options:
            obstacle: str | None = "its rotation is given other options"
        else:
            cos, sin = self.family.cos_sin(angles)
            obstacle = self._obstacle(x.streams, cos, sin)
        if obstacle:
            self.decline(obstacle)
            return self.original(x.compute(), angles, *args, **kwargs)

        batch, lengths = len(x.streams[0].heads), [stream.heads.shape[1] for stream in x.streams]
        table, rows = self.tables.of(angles, cos, sin, batch, lengths)
        return join([self._rotate(s, table, r) for s, r in zip(x.streams, rows, strict=True)])

    def _rotate(self, stream: Stream, table: Tensor, positions: Tensor) -> Tensor:
        """diffusers rotates q and k in separate calls, so the op's second operand has no heads."""
        heads, weight = stream.heads.flatten(0, 1), stream.norm.weight
        if any(hooked(module) for whole in stream.projections for module in whole.modules()):
            heads = heads.clone()  # a hook may have kept what we are about to overwrite
        qknorm_rope(
            heads,
            heads.new_empty(len(heads), 0, heads.shape[2]),
            weight,
            weight,
            table,
            positions,
            is_neox=False,
            eps=stream.norm.eps,
            round_norm=True,
            backend=self.backend,
        )
        return heads.unflatten(0, stream.heads.shape[:2])

    def _obstacle(self, streams: list[Stream], cos: Tensor, sin: Tensor) -> str | None:
        tokens, head_dim = sum(s.heads.shape[1] for s in streams), streams[0].heads.shape[-1]
        if head_dim > QKNORM_ROPE_MAX_HEAD_DIM:
            return f"it has heads of {head_dim}"
        if not cos.shape == sin.shape == (tokens, head_dim // 2):
            return "it has not one angle for each token and pair"
        for norm, _, heads in streams:
            if type(norm) is not self.norm_type or hooked(norm):
                return "its norms are wrapped, hooked or offloaded one by one"
            if norm.weight is None or norm.eps is None or getattr(norm, "bias", None) is not None:
                return "its norms have a bias, or lack a weight or an epsilon"
            if heads.dtype not in HALF_DTYPES:
                return f"it runs in {heads.dtype}, and qknorm_rope takes bf16 and fp16"
            if norm.weight.dtype != heads.dtype:
                return "it mixes dtypes, as under autocast to another dtype than its own"
            if obstacle := common_obstacle(heads, norm.weight, cos, sin):
                return obstacle
        return None
