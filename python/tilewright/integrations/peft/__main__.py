"""Says whether the installed PEFT is served."""

from tilewright.integrations._survey import survey
from tilewright.integrations.peft import _log
from tilewright.integrations.peft._trial import require_compatible


def _attempt() -> None:
    if difference := require_compatible():
        _log.warning("left to PEFT: adapters on parameters, as %s", difference)


survey(_attempt, _log, "by tilewright.integrations.peft.accelerate")
