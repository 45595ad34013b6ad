"""The mixed-batch forward of one linear layer."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from peft.tuners.lora import layer as lora_layer
from torch import Tensor, nn

from tilewright import LORA_MAX_RANK, lora_apply
from tilewright.integrations._compatibility import Decline
from tilewright.integrations.peft._batch import BASE, Batch
from tilewright.integrations.peft._stacks import Adapters, Stacks

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class MixedForward:
    """Stands in for a layer's `_mixed_batch_forward` during one call of the model.

    The layer's own `forward` runs first, so PEFT still deals with merged, disabled and DoRA
    adapters. Adapters that are more than `scale * B @ A` go through PEFT, beside the ones we serve.
    """

    def __init__(self, layer: Linear, batch: Batch, stacks: Stacks, leave_to_peft: Decline) -> None:
        self._layer = layer
        self._batch = batch
        self._stacks = stacks
        self._leave_to_peft = leave_to_peft
        self._ours: Adapters | None = None
        self._theirs: list[str] | None = None
        self._filled: torch.dtype | None = None

    def __call__(self, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any) -> Tensor:
        layer, batch, stacks = self._layer, self._batch, self._stacks
        if adapter_names is not batch.names or not self._can_serve(x, args, kwargs):
            return self._peft(x, *args, adapter_names=adapter_names, **kwargs)
        if self._ours is None:
            self._ours, self._theirs = self._divide()

        y = self._peft(x, adapter_names=self._theirs) if self._theirs else layer.base_layer(x)
        if not self._ours.slots:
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

    def _can_serve(self, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if torch.compiler.is_compiling():
            return False
        unset = lora_layer.VARIANT_KWARG_KEYS  # PEFT passes these in every call, as None
        given = [name for name, value in kwargs.items() if value is not None or name not in unset]
        if given or args:
            self._leave_to_peft(f"layers that are given {', '.join(given) or 'more arguments'}")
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

    def _divide(self) -> tuple[Adapters, list[str] | None]:
        """The adapters that we serve, and `adapter_names` for PEFT if it must serve any."""
        layer = self._layer
        downs, ups = layer.lora_A._modules, layer.lora_B._modules
        dropouts = layer.lora_dropout._modules
        variants, scales = layer.lora_variant, layer.scaling
        ours, theirs = Adapters([], [], [], []), set()
        for slot, name in enumerate(self._batch.adapters):
            if name not in downs:
                continue
            a, b = _bare_weight(downs[name]), _bare_weight(ups[name])
            dropout = dropouts[name]
            if name in variants:
                reason = f"is a variant, {type(variants[name]).__name__}"
            elif a is None or b is None:
                reason = "has lora_bias, hooks, or wrapped or offloaded weights"
            elif type(dropout) is not nn.Identity and dropout is not None and dropout.training:
                reason = "has dropout in training mode; call model.eval()"
            elif a.shape[0] > LORA_MAX_RANK:
                reason = f"has a rank above {LORA_MAX_RANK}"
            else:
                ours.slots.append(slot)
                ours.scales.append(float(scales[name]))
                ours.a.append(a)
                ours.b.append(b)
                continue
            self._leave_to_peft(f"adapter {name!r}, which {reason}")
            theirs.add(name)
        if not theirs:
            return ours, None
        return ours, [name if name in theirs else BASE for name in self._batch.names]


def _bare_weight(module: nn.Module | None) -> Tensor | None:
    """The weight of `module`, if calling it would only multiply by that.

    This runs for every matrix of every adapter in a call, so it avoids `nn.Module.__getattr__`.
    """
    if type(module) is not nn.Linear:
        return None
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        return None
    if "forward" in state and "_hf_hook" not in state:  # device_map's only move tensors
        return None
    parameters = state["_parameters"]
    weight = parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.is_meta or parameters["bias"] is not None:
        return None
    return weight
