import pkgutil
from importlib import import_module

import pytest


@pytest.fixture
def only_lora_apply(monkeypatch):
    """The family's other benchmarks are hidden, so that a test may replace all that are left."""
    for module in pkgutil.iter_modules(import_module("kernels.lora").__path__):
        if module.name.endswith("_cases"):
            cases = import_module(f"kernels.lora.{module.name}")
            monkeypatch.setattr(cases, "BENCHMARKS", {}, raising=False)
