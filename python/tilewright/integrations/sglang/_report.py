"""What the plug-in has left to SGLang in this process."""

import logging

from tilewright.integrations._report import Report

report = Report("SGLang", logging.getLogger("sglang.tilewright"))
