"""Keeps transformers' own PyTorch as the oracle, where flash-linear-attention is installed.

A model's module takes that package's kernels when it is imported, in 5.17 even for a CPU.
"""

import importlib
import importlib.util
import sys

import pytest

_HYBRIDS = ("kimi_linear", "qwen3_5", "qwen3_5_moe", "qwen3_next")


@pytest.hookimpl(trylast=True)  # the models import Triton, whose interpreter must be chosen first
def pytest_configure():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        for family in _HYBRIDS:
            if importlib.util.find_spec(f"transformers.models.{family}"):  # 5.16 has no Kimi
                importlib.import_module(f"transformers.models.{family}.modeling_{family}")
