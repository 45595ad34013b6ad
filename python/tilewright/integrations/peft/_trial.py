"""Holds the installed PEFT to what we rely on, and our mixed batches to its own on a toy model."""

import inspect
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from tilewright.integrations._compatibility import (
    Incompatible,
    refuse,
    require_close,
    require_signature,
    trial,
)
from tilewright.integrations.peft._router import HOOKS, Router

# What we know a layer's mixed batch to depend on. A toy would leave any other at its default.
_KNOWN_STATE = {"base_layer", "lora_A", "lora_B", "lora_dropout", "lora_variant", "scaling"}
_ADAPTERS: dict[str, dict[str, Any]] = {
    "plain": {"r": 2, "lora_alpha": 6, "target_modules": ["embedding", "linear", "decoder"]},
    "rs": {"r": 4, "lora_alpha": 3, "target_modules": ["linear"], "use_rslora": True},
}
_NAMES = ["rs", "__base__", "plain"]
_WIDTH = 8


class _Toy(nn.Module):
    """An encoder and a decoder, with each kind of module that takes `adapter_names`."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        self.encoder.add_module("embedding", nn.Embedding(_WIDTH, _WIDTH))
        self.encoder.add_module("linear", nn.Linear(_WIDTH, _WIDTH))
        self.decoder = nn.Linear(_WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, _WIDTH)

    def get_encoder(self) -> nn.Module:
        return self.encoder

    def forward(self, ids: Tensor, num_beams: int) -> Tensor:
        return self.head(self.decoder(self.encoder(ids).repeat_interleave(num_beams, dim=0)))


def require_compatible() -> None:
    """Raises `Incompatible` if it is not."""
    with trial():
        require_signature(getattr(peft.LoraModel, HOOKS), ["self", "args", "kwargs"])
        mixed = Linear._mixed_batch_forward
        require_signature(mixed, ["self", "x", "args", "adapter_names", "kwargs"])

        model = _adapted_toy()
        layer = model.decoder
        state = {*vars(layer), *layer._modules, *layer._parameters, *layer._buffers}
        unknown = state.intersection(inspect.unwrap(mixed).__code__.co_names) - _KNOWN_STATE
        if unknown:
            raise Incompatible(f"{mixed.__name__} reads {', '.join(sorted(unknown))}")

        ids = torch.randint(_WIDTH, (len(_NAMES), 2))
        theirs = {beams: model(ids, adapter_names=_NAMES, num_beams=beams) for beams in (1, 2)}
        router = Router(model, "torch", refuse)
        vars(model.base_model)[HOOKS] = router
        for beams, expected in theirs.items():
            ours = model(ids, adapter_names=_NAMES, num_beams=beams)
            require_close("the output of a mixed batch", ours, expected)
        if not router.has_served():
            raise Incompatible(f"a mixed batch does not reach {mixed.__name__} through {HOOKS}")


def _adapted_toy() -> Any:
    (first, config), *others = (
        (name, peft.LoraConfig(**options, modules_to_save=["head"]))
        for name, options in _ADAPTERS.items()
    )
    model = peft.get_peft_model(_Toy(), config, first)
    for name, config in others:
        model.add_adapter(name, config)
    for weight in model.float().parameters():
        weight.normal_(std=0.5)
    return model.eval()
