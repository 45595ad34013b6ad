"""Keeps transformers' own PyTorch as an oracle, where flash-linear-attention is installed."""

import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec

_HYBRIDS = ("kimi_linear", "qwen3_5", "qwen3_5_moe", "qwen3_next")


def import_without_fla() -> None:
    """A model's module takes that package's kernels when it is imported, in 5.17 even for a CPU."""
    with ExitStack() as undo:
        if "fla" in sys.modules:
            undo.callback(sys.modules.update, fla=sys.modules["fla"])
        sys.modules.update(fla=None)  # type: ignore[call-overload]
        undo.callback(sys.modules.pop, "fla")
        for family in _HYBRIDS:
            if find_spec(f"transformers.models.{family}"):  # 5.16 has no Kimi
                import_module(f"transformers.models.{family}.modeling_{family}")
