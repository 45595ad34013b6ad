"""Says whether the installed flash-linear-attention is served."""

from tilewright.integrations._survey import survey
from tilewright.integrations.fla import _log, register

survey(register, _log, "after tilewright.integrations.fla.register()")
