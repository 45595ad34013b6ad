"""Holds the installed PEFT to what we rely on, and our mixed batches to its own on a toy model."""

import inspect
from contextlib import nullcontext
from types import SimpleNamespace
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
from tilewright.integrations.peft._batch import BASE
from tilewright.integrations.peft._router import HOOKS, Router

# What we know a layer's mixed batch to depend on. A toy would leave any other at its default.
_KNOWN_STATE = {"base_layer", "lora_A", "lora_B", "lora_dropout", "lora_variant", "scaling"}
_ADAPTERS: dict[str, dict[str, Any]] = {
    "plain": {"r": 2, "lora_alpha": 6, "target_modules": ["embedding", "linear", "decoder"]},
    "rs": {"r": 4, "lora_alpha": 3, "target_modules": ["linear"], "use_rslora": True},
}
_NAMES = ["rs", "__base__", "plain"]
_WIDTH, _INNER, _EXPERTS = 8, 12, 3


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


class _Experts(nn.Module):
    """As transformers' interface for experts takes them. That gives it a `forward`."""

    def __init__(self, config: object) -> None:
        super().__init__()
        self.num_experts, self.act_fn = _EXPERTS, nn.SiLU()
        self.gate_up_proj = nn.Parameter(torch.empty(_EXPERTS, 2 * _INNER, _WIDTH))
        self.down_proj = nn.Parameter(torch.empty(_EXPERTS, _WIDTH, _INNER))


class _Mixture(nn.Module):
    """A block with a router and experts, which see flattened tokens."""

    def __init__(self) -> None:
        from transformers.integrations.moe import use_experts_implementation

        super().__init__()
        kind: Any = use_experts_implementation(type("Experts", (_Experts,), {}))
        self.experts = kind(SimpleNamespace(_experts_implementation="batched_mm"))
        self.gate = nn.Linear(_WIDTH, _EXPERTS)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.gate(tokens).softmax(-1).topk(2)
        return self.experts(tokens, chosen, weights).view_as(x)


class _Blocks(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return self[0](x)


def require_compatible() -> str | None:
    """Raises `Incompatible` if it is not. Returns any difference that affects parameters alone."""
    _try_modules()
    try:
        _try_parameters()
    except Incompatible as difference:
        return str(difference)
    return None


def _try_modules() -> None:
    with trial():
        require_signature(getattr(peft.LoraModel, HOOKS), ["self", "args", "kwargs"])
        mixed = Linear._mixed_batch_forward
        require_signature(mixed, ["self", "x", "args", "adapter_names", "kwargs"])

        model = _adapted(_Toy(), modules_to_save=["head"])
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


def _try_parameters() -> None:
    """PEFT has no mixed batch to compare with, so each row is held to its adapter alone."""
    with trial():
        targets = ["gate.weight", "gate_up_proj", "down_proj"]
        model = _adapted(_Blocks([_Mixture()]), target_modules=[], target_parameters=targets)
        x, alone = torch.randn(len(_NAMES), 2, _WIDTH), []
        for name, row in zip(_NAMES, x.split(1), strict=True):
            if name != BASE:
                model.set_adapter(name)
            with model.disable_adapter() if name == BASE else nullcontext():
                alone.append(model(row))
        vars(model.base_model)[HOOKS] = Router(model, "torch", refuse)
        ours = model(x, adapter_names=_NAMES)
        require_close("the output of adapted experts", ours, torch.cat(alone))


def _adapted(toy: nn.Module, **shared: Any) -> Any:
    (first, config), *others = (
        (name, peft.LoraConfig(**options | shared)) for name, options in _ADAPTERS.items()
    )
    model = peft.get_peft_model(toy, config, first)
    for name, config in others:
        model.add_adapter(name, config)
    for weight in model.float().parameters():
        weight.normal_(std=0.5)
    return model.eval()
