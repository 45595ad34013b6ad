"""Puts one of our ops in the registry of a function of flash-linear-attention."""

from typing import Any

from tilewright.integrations._compatibility import Incompatible, Notes
from tilewright.integrations._patches import Patches
from tilewright.integrations.fla._arguments import Signature, call
from tilewright.integrations.fla._entries import Entry
from tilewright.integrations.fla._obstacles import cannot_serve, would_not_gain

_PRIORITY = 1  # ahead of FlashQLA and FlashKDA, which then get what we decline


class Service:
    """The verifier and the implementation for one entry."""

    def __init__(self, entry: Entry, backend: str | None, notes: Notes) -> None:
        self.entry, self._backend, self._notes = entry, backend, notes
        self._signature = Signature(entry)

    def verify(self, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
        """FLA takes an error here for a refusal, and then judges the call itself."""
        arguments = self._signature.bind(args, kwargs)
        if unfollowed := self._signature.unfollowed(arguments):
            obstacle: str | None = f"it is given {', '.join(unfollowed)}"
        else:
            obstacle = cannot_serve(self.entry, arguments)
        if not obstacle and self._backend is None:
            obstacle = would_not_gain(self.entry, arguments)
        if obstacle:
            self._notes.add(f"{self.entry.name}, as {obstacle}")
        return not obstacle, obstacle

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return call(self.entry, self._signature.bind(args, kwargs), self._backend)


def install(service: Service, patches: Patches) -> None:
    from fla import backends

    class Tilewright(backends.BaseBackend):  # type: ignore[misc]
        backend_type = "tilewright"
        env_var = "FLA_TILEWRIGHT"
        priority = _PRIORITY

    function = service.entry.function
    if not hasattr(function, "__wrapped__"):
        raise Incompatible("it asks no back end, as under FLA_DISABLE_BACKEND_DISPATCH=1")
    try:
        backends.register(function, backend=Tilewright, verifier=service.verify)(service.run)
    except (KeyError, TypeError) as error:
        raise Incompatible(f"fla.backends.register raised {error!r}") from error
    # Its registry cannot drop a back end.
    patches.callback(setattr, Tilewright, "is_available", staticmethod(lambda: False))
