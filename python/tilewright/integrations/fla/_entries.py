"""The functions of flash-linear-attention that we serve, and the op for each.

Not its steps: their time is that of its wrappers, or of moving the states, and we gain on neither.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tilewright import chunk_gated_delta_rule, chunk_kda


class Entry(NamedTuple):
    rule: str  # its package in fla.ops
    op: Callable[..., Any]

    @property
    def is_kda(self) -> bool:
        return self.rule == "kda"

    @property
    def name(self) -> str:
        return f"chunk_{self.rule}"

    @property
    def function(self) -> Any:
        return getattr(importlib.import_module(f"fla.ops.{self.rule}.chunk"), self.name)


ENTRIES = (Entry("gated_delta_rule", chunk_gated_delta_rule), Entry("kda", chunk_kda))
