"""A copy of a processor's own `__call__`, in which the norms and the rotation are ours."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.integrations._compatibility import (
    Decline,
    Incompatible,
    Notes,
    named_parameters,
    refuse,
    require_close,
    trial,
)
from tilewright.integrations._rebind import rebind
from tilewright.integrations.diffusers._deferred import NORMS, DeferringLayer
from tilewright.integrations.diffusers._families import FAMILIES
from tilewright.integrations.diffusers._processor import fused
from tilewright.integrations.diffusers._rotation import Rotation
from tilewright.integrations.diffusers._tables import Tables

_ANGLES = "image_rotary_emb"

# Those known not to act between the norms and the rotation. The trial cannot vouch for others.
_KNOWN_ARGUMENTS = {
    "hidden_states",
    "encoder_hidden_states",
    "encoder_hidden_states_mask",
    "attention_mask",
    _ANGLES,
}


class Fusion:
    """One for each class of processor in a model."""

    def __init__(self, kind: Any, tables: Tables, backend: str | None, notes: Notes) -> None:
        self.kind, self._original = kind, kind.__call__
        self._tables, self._backend, self._notes = tables, backend, notes
        self._family, self._module = FAMILIES[kind.__name__], sys.modules[kind.__module__]
        self._parameters = named_parameters(self._original)[2:]
        try:
            with trial():
                for layer, inputs in self._family.samples(self._module):
                    self._compare(layer.half().eval(), inputs)
            self._fused = self._copy(backend, self._decline)
            self.compatible = True
        except Incompatible as difference:
            self._decline(str(difference))
            self.compatible = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be loaded under another release, so it is judged again."""
        return type(self), (self.kind, self._tables, self._backend, self._notes)

    def __call__(self, processor: object, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if obstacle := self._obstacle(dict(zip(self._parameters, args, strict=False)) | kwargs):
            self._decline(obstacle)
        elif self.compatible:
            return self._fused(processor, layer, *args, **kwargs)
        return self.kind.__call__(processor, layer, *args, **kwargs)

    def _obstacle(self, arguments: dict[str, Any]) -> str | None:
        if self.kind.__call__ is not self._original:
            return "its class got another __call__ after accelerate"
        if arguments.get(_ANGLES) is None:
            return f"it is given no {_ANGLES}"
        for name, value in arguments.items():
            if value is not None and name not in _KNOWN_ARGUMENTS:
                return f"it is given {name}, an argument that we do not know"
        return None

    def _decline(self, why: str) -> None:
        self._notes.add(f"{self.kind.__name__}, as {why}")

    def _copy(self, backend: str | None, decline: Decline) -> Callable[..., Any]:
        family = self._family
        rotate = getattr(self._module, family.rotate)
        rotation = Rotation(rotate, family, self._norm_type, self._tables, backend, decline)
        copy = rebind(self._original, {family.rotate: rotation})

        def run(processor: object, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return copy(processor, DeferringLayer(layer), *args, **kwargs)

        return run

    def _compare(self, layer: Any, inputs: dict[str, Any]) -> None:
        self._norm_type = type(layer.norm_q)
        for name, norm in layer.named_children():
            if name in NORMS:
                norm.weight += 0.3 * torch.randn_like(norm.weight)
                norm.eps = 0.2  # large enough to show
        theirs = layer(**inputs)
        layer.set_processor(fused(self.kind(), self._copy("torch", refuse)))
        require_close("its output", _joined(layer(**inputs)), _joined(theirs))


def _joined(outputs: Tensor | tuple[Tensor, ...]) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else torch.cat(outputs, dim=1)
