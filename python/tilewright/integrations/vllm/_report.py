"""What the plug-in has taken over in this process, and what it has left to vLLM."""

import logging

from tilewright.integrations._report import Report


class _Report(Report):
    def __init__(self) -> None:
        super().__init__("vLLM", logging.getLogger("vllm.tilewright"))  # it shows only its own
        self.fused: set[str] = set()  # names of the layers where one op of ours does several steps
        self.products: set[str] = set()  # and of the linear ones whose products are ours

    def clear(self) -> None:
        super().clear()
        self.fused.clear()
        self.products.clear()


report = _Report()
