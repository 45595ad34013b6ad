"""Says whether the installed vLLM is served."""

from tilewright.integrations._survey import survey_plugin
from tilewright.integrations.vllm._plugin import install
from tilewright.integrations.vllm._report import report

survey_plugin(install, report.log, "vllm.general_plugins", "TILEWRIGHT_VLLM")
