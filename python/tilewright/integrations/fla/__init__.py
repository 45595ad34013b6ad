"""Be a back end of flash-linear-attention. docs/fla.md says what is served."""

import logging

from tilewright._runtime.checks import Checker
from tilewright.integrations._compatibility import Incompatible, Notes, trial
from tilewright.integrations._patches import Patches
from tilewright.integrations.fla._backend import Service, install
from tilewright.integrations.fla._entries import ENTRIES
from tilewright.integrations.fla._trial import require_compatible

__all__ = ["register", "unregister"]

_log = logging.getLogger("tilewright.fla")
_patches = Patches()


def register(*, backend: str | None = None) -> None:
    """Serve the prefills of flash-linear-attention's gated delta rule and KDA, in every model.

    A call that needs gradients, or that we cannot serve, stays with that library, and so does a
    function that this release computes differently. `backend` is passed on to the kernels, and
    lifts the limits to the devices and sizes at which they are expected to gain.
    """
    Checker("register").backend(backend)
    import fla.backends  # noqa: F401  # to lack the library is an error, not a difference

    unregister()
    notes, served = Notes("FLA"), []
    for entry in ENTRIES:
        try:
            with trial():
                require_compatible(entry)
            install(Service(entry, backend, notes), _patches)
            served.append(entry.name)
        except Incompatible as difference:
            notes.add(f"{entry.name}, as {difference}")
    if served:
        _log.info("registered for %s", ", ".join(served))


def unregister() -> None:
    """Undo `register`."""
    _patches.close()
