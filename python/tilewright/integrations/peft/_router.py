"""Tells every adapted module, for the length of one call, which adapter each row takes.

PEFT does that by walking every module of every adapter three times a call. This walk skips the
adapters' own modules, and is cheap enough to repeat, so nothing about the model is remembered.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from peft import LoraModel, PeftModel
from peft.tuners.lora import Linear, LoraLayer
from peft.utils import other
from torch import nn

from tilewright.integrations._compatibility import Decline, mentioned_names
from tilewright.integrations.peft._batch import BASE, Batch
from tilewright.integrations.peft._linear import MixedForward
from tilewright.integrations.peft._stacks import Stacks

_Patch = tuple[object, str, object]  # an owner, the name of an attribute, and its value

HOOKS = "_enable_peft_forward_hooks"
_SERVED = {"adapter_names", "num_beams"}


class Router:
    """Stands in for `LoraModel._enable_peft_forward_hooks`, which wraps forward and generate.

    Like that, it sees all of the model's arguments. A call with one that PEFT heeds, and we do not,
    goes to PEFT.
    """

    def __init__(self, model: PeftModel, backend: str | None, leave_to_peft: Decline) -> None:
        self._tuner = model.base_model
        self._backend = backend
        self._leave_to_peft = leave_to_peft
        heeded = mentioned_names(getattr(LoraModel, HOOKS)) | model.special_peft_forward_args
        self._unknown = heeded - _SERVED
        self._stacks: dict[nn.Module, Stacks] = {}
        self._busy = False

    def describe(self) -> str:
        """How many layers we serve, and which kinds stay with PEFT."""
        modules = _adapted(self._tuner)
        others = Counter(type(module).__name__ for module in modules if type(module) is not Linear)
        served = f"lora_apply serves {len(modules) - others.total()} linear layers"
        return served + "".join(f", PEFT keeps {count} {kind}" for kind, count in others.items())

    def has_served(self) -> bool:
        return any(stacks.filled for stacks in self._stacks.values())

    def __call__(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        names = kwargs.get("adapter_names")
        if isinstance(names, list | tuple) and not torch.compiler.is_compiling():
            modules = _adapted(self._tuner)
            unknown = [
                name for name in kwargs if name in self._unknown and kwargs[name] is not None
            ]
            if unknown:
                self._leave_to_peft(f"calls with {', '.join(unknown)}")
            elif not (self._busy or self._tuner.training) and _all_exist(names, modules):
                return self._route(modules, names, kwargs.get("num_beams"))
        # PEFT serves the rest, or refuses it in its own words.
        return LoraModel._enable_peft_forward_hooks(self._tuner, *args, **kwargs)

    @contextmanager
    def _route(self, modules: list[nn.Module], names: Sequence[str], beams: Any) -> Iterator[None]:
        prompts = Batch(names, self._backend)
        batches = dict.fromkeys(modules, prompts)
        if isinstance(beams, int) and beams > 1:
            # Beam search repeats each row, but only after an encoder has run.
            repeated = Batch([name for name in names for _ in range(beams)], self._backend)
            encoder = set(self._encoder_modules())
            batches = {module: prompts if module in encoder else repeated for module in modules}
        self._stacks = {
            module: self._stacks.get(module) or Stacks()
            for module in modules
            if type(module) is Linear
        }
        patches: list[_Patch] = []
        for module, batch in batches.items():
            # PEFT passes the names with a hook, which would put each call on torch's slow path.
            patches.append((module, "forward", partial(module.forward, adapter_names=batch.names)))
            if type(module) is Linear:
                mixed = MixedForward(module, batch, self._stacks[module], self._leave_to_peft)
                patches.append((module, "_mixed_batch_forward", mixed))
        with _patched([*patches, (self, "_busy", True)]):
            yield

    def _encoder_modules(self) -> list[nn.Module]:
        model: Any = self._tuner.model
        encoder = model.get_encoder() if hasattr(model, "get_encoder") else model
        return [] if encoder is model or encoder is None else _adapted(encoder)


@contextmanager
def _patched(patches: list[_Patch]) -> Iterator[None]:
    """Set attributes for a while, without the cost of `nn.Module.__setattr__`."""
    before = [vars(owner).get(name) for owner, name, _ in patches]
    try:
        for owner, name, value in patches:
            vars(owner)[name] = value
        yield
    finally:
        for (owner, name, _), value in zip(patches, before, strict=True):
            if value is None:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = value


def _adapted(root: nn.Module) -> list[nn.Module]:
    """The modules under `root` that take `adapter_names`, each once."""
    found: dict[nn.Module, None] = {}
    pending: list[nn.Module | None] = [root]
    while pending:
        module = pending.pop()
        if module is None:
            continue
        if isinstance(module, LoraLayer):
            found[module] = None
            pending.append(module.base_layer)
        else:
            if isinstance(module, other.AuxiliaryTrainingWrapper):
                found[module] = None
            pending += module._modules.values()
    return list(found)


def _all_exist(names: Sequence[str], modules: list[nn.Module]) -> bool:
    missing = set(names) - {BASE}
    for module in modules:
        if missing and isinstance(module, LoraLayer):
            missing.difference_update(module.lora_A, module.lora_embedding_A)
    return not missing
