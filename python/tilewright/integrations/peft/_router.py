"""Tells every adapted module, for the length of one call, which adapter each row takes.

PEFT does that by walking every module of every adapter three times a call. We read the model once,
and keep that until it changes or a call names other adapters.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from peft import LoraModel, PeftModel
from peft.tuners.lora import Linear, LoraLayer, ParamWrapper
from torch import nn

from tilewright.integrations._compatibility import Decline, mentioned_names
from tilewright.integrations.peft._adapters import read_adapters
from tilewright.integrations.peft._batch import Batch
from tilewright.integrations.peft._copy import Copy, Load, copies
from tilewright.integrations.peft._experts import ExpertsLayer
from tilewright.integrations.peft._layer import Layer, Patch, patched
from tilewright.integrations.peft._linear import LinearLayer
from tilewright.integrations.peft._parameters import ParameterLayer
from tilewright.integrations.peft._sites import Sites
from tilewright.integrations.peft._stacks import Stacks
from tilewright.integrations.peft._watch import Watch

HOOKS = "_enable_peft_forward_hooks"
_REMOVALS = ("delete_adapter", "unload", "merge_and_unload")
_SERVED = {"adapter_names", "num_beams"}
_FORWARD = attrgetter("forward")


class Router:
    """Stands in for `LoraModel._enable_peft_forward_hooks`, which wraps forward and generate.

    Like that, it sees all of the model's arguments. A call with one that PEFT heeds, and we do not,
    goes to PEFT. `no_parameters` is why adapters on parameters cannot be served, if they cannot.
    """

    def __init__(
        self,
        model: PeftModel,
        backend: str | None,
        leave_to_peft: Decline,
        no_parameters: str | None = None,
    ) -> None:
        self.tuner = model.base_model
        self.leave_to_peft = leave_to_peft
        self.no_parameters = no_parameters
        self._backend = backend
        heeded = mentioned_names(getattr(LoraModel, HOOKS)) | model.special_peft_forward_args
        self._unknown = heeded - _SERVED
        self._reading: _Reading | None = None
        self._batch: Batch | None = None
        self._busy = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model must be read anew: a reading refers to its modules' insides."""
        return vars(self) | {"_reading": None, "_batch": None}

    def install(self) -> None:
        """Also stands before PEFT's ways to remove adapters, as a reading would keep them alive."""
        removals = {name: partial(self._remove, name) for name in _REMOVALS}
        vars(self.tuner).update(removals, **{HOOKS: self})

    def uninstall(self) -> None:
        for name in (HOOKS, *_REMOVALS):
            vars(self.tuner).pop(name, None)

    def _remove(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._reading = None
        return getattr(LoraModel, method)(self.tuner, *args, **kwargs)

    def describe(self) -> str:
        """How many layers we serve, and which kinds stay with PEFT."""
        kinds = Counter(map(type, Sites(self.tuner.model, Watch()).adapted))
        served = f"tilewright serves {kinds.pop(Linear, 0)} linear layers"
        if ParamWrapper in kinds:
            served += f" and {kinds.pop(ParamWrapper)} parameters"
        return served + "".join(f", PEFT keeps {n} {kind.__name__}" for kind, n in kinds.items())

    def has_served(self) -> bool:
        return bool(self._reading and any(s.load for s in self._reading.stacks.values()))

    def __call__(self, *args: Any, **kwargs: Any) -> AbstractContextManager[None]:
        names = kwargs.get("adapter_names")
        if isinstance(names, list | tuple) and not torch.compiler.is_compiling():
            unknown = [
                name for name in kwargs if name in self._unknown and kwargs[name] is not None
            ]
            if unknown:
                self.leave_to_peft(f"calls with {', '.join(unknown)}")
            elif not (self._busy or self.tuner.training):
                batch = self._batch_of(names)
                reading = self._read(batch.adapters)
                if reading.has_all:
                    return self._route(reading, batch, kwargs.get("num_beams"))
        # PEFT serves the rest, or refuses it in its own words.
        return LoraModel._enable_peft_forward_hooks(self.tuner, *args, **kwargs)

    def _batch_of(self, names: Sequence[str]) -> Batch:
        """The last call's, with its plans, unless a CUDA graph would outlive them."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return Batch(names, self._backend)
        if self._batch is None or self._batch.names != list(names):
            self._batch = Batch(names, self._backend)
        return self._batch

    def _read(self, adapters: list[str]) -> "_Reading":
        last = self._reading
        if last and last.adapters == adapters and last.watch.holds():
            return last
        self._reading = None  # its stacks are about to be assigned anew
        self._reading = _Reading(self, adapters, last.stacks if last else {})
        return self._reading

    def _route(self, reading: "_Reading", batch: Batch, beams: Any) -> AbstractContextManager[None]:
        prompts, encoder = batch, set[nn.Module]()
        if isinstance(beams, int) and beams > 1:
            # Beam search repeats each row, but only after an encoder has run.
            batch, encoder = Batch(prompts.repeated(beams), self._backend), self._encoder()
        reading.copy_weights()
        return patched([*reading.patches(batch, prompts, encoder), (vars(self), "_busy", True)])

    def _encoder(self) -> set[nn.Module]:
        model: Any = self.tuner.model
        encoder = model.get_encoder() if hasattr(model, "get_encoder") else model
        return set() if encoder is model or encoder is None else set(encoder.modules())


class _Reading:
    """The model's layers, ready for these adapters. It takes over what it can of `old` stacks."""

    def __init__(self, router: Router, adapters: list[str], old: dict[nn.Module, Stacks]) -> None:
        self.adapters = adapters
        self.watch = Watch()
        self.watch.table(router.tuner)
        self.sites = Sites(router.tuner.model, self.watch)
        self.layers: list[Layer] = []
        self.stacks: dict[nn.Module, Stacks] = {}
        running: dict[nn.Module, dict[str, Stacks]] = {}  # by module of experts
        missing = set(adapters)
        for module, site in self.sites.adapted.items():
            if isinstance(module, LoraLayer):
                missing.difference_update(module.lora_A, module.lora_embedding_A)
            if type(module) is Linear:
                stacks = self._stack(module, old)
                self.layers.append(LinearLayer(module, site, stacks, router.leave_to_peft))
            elif type(module) is ParamWrapper:
                owner, shape = module.get_base_layer(), module.get_param().shape
                stacks = self._stack(module, old, shape[0] if len(shape) == 3 else None)
                if stacks.experts and owner not in running:
                    running[owner] = {}
                    self.layers.append(ExpertsLayer(owner, site, running[owner]))
                shared = running.get(owner, {})
                layer = ParameterLayer(module, site, stacks, shared, router.no_parameters)
                self.layers.append(layer)
            else:
                self.layers.append(Layer(module, site))
        self.has_all = not missing
        # Only the stacked layers' adapters are watched, so one that is in no stack may go unseen.
        stacked = {slot for stacks in self.stacks.values() for slot in stacks.adapters.slots}
        self.watch.blind |= len(stacked) < len(adapters)
        self.watch.start()
        self._loads: list[Load] = []
        self._copies: list[Copy] = []
        self._patched = [layer.module for layer in self.layers]
        self._patched += (module for module, _ in self.sites.wrappers)
        self._patches: list[Patch] = []
        self._made_for: object = None

    def copy_weights(self) -> None:
        """Into the stacks that are laid out. The others are filled as their layers run."""
        loads = [stacks.load for stacks in self.stacks.values() if stacks.load]
        if loads != self._loads:
            self._copies, self._loads = copies(loads), loads
        for copy in self._copies:
            copy()

    def _stack(
        self, module: Any, old: dict[nn.Module, Stacks], experts: int | None = None
    ) -> Stacks:
        stacks = self.stacks[module] = old.get(module) or Stacks(experts)
        adapters = read_adapters(module, self.adapters, self.watch, experts or 1)
        stacks.assign(adapters, len(self.adapters))
        return stacks

    def patches(self, batch: Batch, prompts: Batch, encoder: set[nn.Module]) -> list[Patch]:
        """The modules in `encoder` take `prompts`, and the others `batch`."""
        made_for = (batch, list(map(_FORWARD, self._patched)))
        if made_for != self._made_for:
            self._patches = [
                layer.patch(prompts if layer.module in encoder else batch) for layer in self.layers
            ]
            # A module may be patched more than once. The last patch wins, and calls the others.
            latest = {id(state): new for state, name, new in self._patches if name == "forward"}
            for module, wrapper in self.sites.wrappers:
                state = vars(module)
                inner = latest.get(id(state), module.forward)
                latest[id(state)] = partial(getattr(self.sites, wrapper), inner)
                self._patches.append((state, "forward", latest[id(state)]))
            self._made_for = made_for
        return self._patches
