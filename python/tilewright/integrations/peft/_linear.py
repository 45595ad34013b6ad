"""The mixed-batch forward of one linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora.layer import VARIANT_KWARG_KEYS
from torch import Tensor, nn

from tilewright.integrations.peft._batch import BASE, Batch
from tilewright.integrations.peft._stacks import Adapter, Stacks
from tilewright.lora._validate import MAX_RANK
from tilewright.lora.api import lora_apply

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class MixedForward:
    """Stands in for a layer's `_mixed_batch_forward` during one call of the model.

    The layer's own `forward` runs first, so PEFT still deals with merged, disabled and DoRA
    adapters. Adapters that are more than `scale * B @ A` go through PEFT, beside the ones we serve.
    """

    def __init__(
        self, layer: Linear, batch: Batch, stacks: Stacks, leave_to_peft: Callable[[str], None]
    ) -> None:
        self._layer = layer
        self._batch = batch
        self._stacks = stacks
        self._leave_to_peft = leave_to_peft
        self._ours: list[Adapter] | None = None
        self._theirs: list[str] | None = None
        self._filled: torch.dtype | None = None

    def __call__(self, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any) -> Tensor:
        layer, batch, stacks = self._layer, self._batch, self._stacks
        if adapter_names is not batch.names or not self._can_serve(x):
            return self._peft(x, *args, adapter_names=adapter_names, **kwargs)
        if self._ours is None:
            self._ours, self._theirs = self._divide(x.device)

        if self._theirs:
            y = self._peft(x, *args, adapter_names=self._theirs, **kwargs)
        else:
            for key in VARIANT_KWARG_KEYS:
                kwargs.pop(key, None)
            y = layer.base_layer(x, *args, **kwargs)
        if not self._ours:
            return y

        if y.dtype != self._filled:
            stacks.fill(self._ours, len(batch.adapters), like=y)
            self._filled = y.dtype
        if x.dtype != y.dtype:  # under autocast
            x = x.to(y.dtype)
        y = y.contiguous()
        rows = x.flatten(0, -2)
        lora_apply(
            rows,
            [stacks.a],
            [stacks.b],
            y.flatten(0, -2),
            batch.plan(rows.shape[0], y.device),
            stacks.scales,
            ranks=stacks.ranks,
            backend=batch.backend,
        )
        return y

    def _peft(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return Linear._mixed_batch_forward(self._layer, x, *args, **kwargs)

    def _can_serve(self, x: Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        if type(x) is not Tensor or x.dim() < 2 or x.dtype not in _DTYPES:
            self._leave_to_peft(f"inputs that are a {x.dim()}-D {type(x).__name__} of {x.dtype}")
            return False
        if torch.is_grad_enabled() and (
            x.requires_grad or any(weight.requires_grad for weight in self._layer.parameters())
        ):
            self._leave_to_peft("layers that need gradients; use torch.no_grad() for inference")
            return False
        return True

    def _divide(self, device: torch.device) -> tuple[list[Adapter], list[str] | None]:
        """The adapters that we serve, and `adapter_names` for PEFT if it must serve any."""
        layer = self._layer
        downs, ups = layer.lora_A._modules, layer.lora_B._modules
        dropouts = layer.lora_dropout._modules
        ours, theirs = [], set()
        for slot, name in enumerate(self._batch.adapters):
            if name not in downs:
                continue
            a, b = _bare_weight(downs[name], device), _bare_weight(ups[name], device)
            dropout = dropouts[name]
            if name in layer.lora_variant:
                reason = f"is a variant, {type(layer.lora_variant[name]).__name__}"
            elif a is None or b is None:
                reason = "has lora_bias, hooks, or wrapped or offloaded weights"
            elif type(dropout) is not nn.Identity and dropout is not None and dropout.training:
                reason = "has dropout in training mode; call model.eval()"
            elif a.shape[0] > MAX_RANK:
                reason = f"has a rank above {MAX_RANK}"
            else:
                ours.append(Adapter(slot, a, b, float(layer.scaling[name])))
                continue
            self._leave_to_peft(f"adapter {name!r}, which {reason}")
            theirs.add(name)
        if not theirs:
            return ours, None
        return ours, [name if name in theirs else BASE for name in self._batch.names]


def _bare_weight(module: nn.Module | None, device: torch.device) -> Tensor | None:
    """The weight of `module`, if calling it on `device` would only multiply by that."""
    if type(module) is not nn.Linear or module._forward_hooks or module._forward_pre_hooks:
        return None
    if "forward" in vars(module) and "_hf_hook" not in vars(module):  # device_map's are harmless
        return None
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if type(weight) is not nn.Parameter or bias is not None or weight.device != device:
        return None
    return weight
