"""Judges a release of an engine by what we rely on, not by its number."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

# Ten times what rounding to fp16 does to a small layer.
_TOLERANCE = 1e-2

Decline = Callable[[str], None]  # takes what we leave to the engine, and why


class Incompatible(Exception):
    """The engine is not as we rely on it to be. The message names the difference."""


class Notes:
    """Warns of what one model leaves to its engine, once for each thing."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._noted: set[str] = set()

    def add(self, what: str) -> None:
        if not torch.compiler.is_compiling() and what not in self._noted:
            self._noted.add(what)
            log = logging.getLogger(f"tilewright.{self._engine.lower()}")
            log.warning("left to %s: %s", self._engine, what)


@contextmanager
def trial() -> Iterator[None]:
    """Runs small, seeded modules on the CPU. Whatever goes wrong in them is `Incompatible`.

    No GPU is touched, and the caller's random numbers, autocast and default device are kept out.
    """
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
    ):
        torch.default_generator.manual_seed(0)
        try:
            yield
        except Incompatible:
            raise
        except Exception as error:
            raise Incompatible(f"a trial raised {type(error).__name__}: {error}") from error


def describe(error: Exception) -> str:
    """In one line. An `Incompatible` is our own wording, and needs no class's name."""
    kind = "" if isinstance(error, Incompatible) else f"{type(error).__name__}: "
    return f"{kind}{error}".partition("\n")[0]


def refuse(why: str) -> NoReturn:
    """The `Decline` of a trial, which shows nothing unless we serve it."""
    raise Incompatible(why)


def require_close(what: str, ours: Tensor, theirs: Tensor) -> None:
    """Holds each row to the tolerance, so that one wrong token cannot hide among others."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        expected = f"{ours.dtype} {list(ours.shape)}"
        raise Incompatible(f"{what} is {theirs.dtype} {list(theirs.shape)}, not {expected}")
    ours, theirs = ours.double(), theirs.double()
    error = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())
    if not error < _TOLERANCE:
        raise Incompatible(f"{what} differs from ours by {error:.0%}")


def require_signature(function: Callable[..., Any], expected: Sequence[str]) -> None:
    """The names must be these, in this order."""
    found = list(inspect.signature(function).parameters)
    if found != list(expected):
        names = f"({', '.join(found)}), not ({', '.join(expected)})"
        raise Incompatible(f"{function.__name__} takes {names}")


def named_parameters(function: Callable[..., Any]) -> list[str]:
    """All but `*args` and `**kwargs`."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def mentioned_names(function: Callable[..., Any]) -> set[str]:
    """The keywords that a function may heed or pass on: its parameters, and its strings."""
    constants = inspect.unwrap(function).__code__.co_consts
    values = (value for c in constants for value in (c if type(c) in (tuple, frozenset) else [c]))
    return {*named_parameters(function), *(value for value in values if type(value) is str)}
