"""Finds transformers' own code behind a function that it may hand to others."""

import inspect
from typing import Any

from torch import nn


def reference(function: Any) -> Any:
    """The plain PyTorch behind a function that transformers may hand to a package or to the Hub."""
    if isinstance(function, nn.Module):  # as the package `kernels` wraps it
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function, stop=_is_foreign)


def _is_foreign(function: Any) -> bool:
    return not function.__globals__["__name__"].startswith("transformers.")
