"""Says whether the installed SGLang is served."""

from tilewright.integrations._survey import survey_plugin
from tilewright.integrations.sglang import _plugin
from tilewright.integrations.sglang._report import report


def _attempt() -> None:
    _plugin.install()
    _plugin.install_parts()


survey_plugin(_attempt, report.log, "sglang.srt.plugins", "TILEWRIGHT_SGLANG")
