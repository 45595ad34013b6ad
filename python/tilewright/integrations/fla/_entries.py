"""The functions of flash-linear-attention that we serve, and the op for each."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from tilewright import chunk_gated_delta_rule, chunk_kda, recurrent_gated_delta_rule, recurrent_kda


class Entry(NamedTuple):
    rule: str  # its package in fla.ops
    is_step: bool
    op: Callable[..., Any]
    dispatched: bool = True  # whether FLA asks its back ends there

    @property
    def is_kda(self) -> bool:
        return self.rule == "kda"

    @property
    def name(self) -> str:
        return f"fused_recurrent_{self.rule}_fwd" if self.is_step else f"chunk_{self.rule}"

    @property
    def module(self) -> ModuleType:
        file = "fused_recurrent" if self.is_step else "chunk"
        return importlib.import_module(f"fla.ops.{self.rule}.{file}")


ENTRIES = (
    Entry("gated_delta_rule", False, chunk_gated_delta_rule),
    Entry("gated_delta_rule", True, recurrent_gated_delta_rule, dispatched=False),
    Entry("kda", False, chunk_kda),
    Entry("kda", True, recurrent_kda),
)
