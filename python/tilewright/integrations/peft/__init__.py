"""Serve PEFT's mixed-adapter batches with `lora_apply`. docs/peft.md says what is served."""

import logging
from typing import TypeVar

import peft

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import BACKENDS
from tilewright.integrations.peft._router import Router

__all__ = ["accelerate", "restore"]

# We stand in for two private methods, so a release is listed only once the tests have passed on it.
_RELEASES = ("0.21",)
_PATCHED = "_enable_peft_forward_hooks"

_log = logging.getLogger("tilewright.peft")

Model = TypeVar("Model", bound=peft.PeftModel)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Make `model(...)` and `model.generate(...)` use our kernels when given `adapter_names`.

    Patches `model` in place and returns it. Its modules and weights stay as they are, and adapters
    may come, go and change afterwards. `backend` is passed on to the kernels.
    """
    if ".".join(peft.__version__.split(".")[:2]) not in _RELEASES:
        known = " or ".join(f"{release}.x" for release in _RELEASES)
        raise RuntimeError(f"accelerate: peft must be version {known}, got {peft.__version__}")
    check = Checker("accelerate")
    tuner = _tuner(check, model)
    if backend is not None and backend not in BACKENDS:
        check.wrong_value("backend", f"None or one of {', '.join(BACKENDS)}", repr(backend))
    router = Router(tuner, backend)
    vars(tuner)[_PATCHED] = router
    _log.info("replaced LoraModel.%s on this model: %s", _PATCHED, router.describe())
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate`, free the memory that it held, and return `model`."""
    tuner = _tuner(Checker("restore"), model)
    if isinstance(vars(tuner).get(_PATCHED), Router):
        del vars(tuner)[_PATCHED]
    return model


def _tuner(check: Checker, model: object) -> peft.LoraModel:
    if not isinstance(model, peft.PeftModel):
        check.wrong_type("model", "a peft.PeftModel", type(model).__name__)
    if type(model.base_model) is not peft.LoraModel:
        got = f"{type(model.active_peft_config).__name__} adapters"
        check.wrong_type("model", "a PeftModel with LoraConfig adapters", got)
    return model.base_model
