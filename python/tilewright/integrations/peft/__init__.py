"""Serve PEFT's mixed-adapter batches with the LoRA ops. docs/peft.md says what is served."""

import logging
from typing import TypeVar

import peft

from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Incompatible, Notes
from tilewright.integrations.peft._router import HOOKS, Router
from tilewright.integrations.peft._trial import require_compatible

__all__ = ["accelerate", "restore"]

_log = logging.getLogger("tilewright.peft")

Model = TypeVar("Model", bound=peft.PeftModel)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Make `model(...)` and `model.generate(...)` use our kernels when given `adapter_names`.

    Patches `model` in place and returns it. Its modules and weights stay as they are, and adapters
    may come, go and change afterwards. `backend` is passed on to the kernels.
    If this release of PEFT computes a mixed batch differently, it keeps them, with a warning.
    """
    check = Checker("accelerate")
    _tuner(check, model)
    check.backend(backend)
    notes = Notes("PEFT")
    try:
        no_parameters = require_compatible()
    except Incompatible as difference:
        notes.add(f"every mixed batch, as {difference}")
        return restore(model)
    router = Router(model, backend, notes.add, no_parameters)
    router.install()
    _log.info("replaced LoraModel.%s on this model: %s", HOOKS, router.describe())
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, free the memory that it held, and return `model`."""
    tuner = _tuner(Checker("restore"), model)
    if isinstance(router := vars(tuner).get(HOOKS), Router):
        router.uninstall()
    return model


def _tuner(check: Checker, model: object) -> peft.LoraModel:
    if not isinstance(model, peft.PeftModel):
        check.wrong_type("model", "a peft.PeftModel", type(model).__name__)
    if type(model.base_model) is not peft.LoraModel:
        got = f"{type(model.active_peft_config).__name__} adapters"
        check.wrong_type("model", "a PeftModel with LoraConfig adapters", got)
    return model.base_model
