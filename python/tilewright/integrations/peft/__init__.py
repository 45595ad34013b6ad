"""Serve PEFT's mixed-adapter batches with `lora_apply`. docs/peft.md says what is served."""

import logging
from typing import TypeVar

import peft

from tilewright._runtime.checks import Checker
from tilewright._runtime.dispatch import require_backend
from tilewright.integrations._checks import require_release
from tilewright.integrations.peft._router import Router

__all__ = ["accelerate", "restore"]

_RELEASES = ("0.21",)
_PATCHED = "_enable_peft_forward_hooks"

_log = logging.getLogger("tilewright.peft")

Model = TypeVar("Model", bound=peft.PeftModel)


def accelerate(model: Model, *, backend: str | None = None) -> Model:
    """Make `model(...)` and `model.generate(...)` use our kernels when given `adapter_names`.

    Patches `model` in place and returns it. Its modules and weights stay as they are, and adapters
    may come, go and change afterwards. `backend` is passed on to the kernels.
    """
    require_release("accelerate", "peft", peft.__version__, _RELEASES)
    check = Checker("accelerate")
    tuner = _tuner(check, model)
    require_backend(check, backend)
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
