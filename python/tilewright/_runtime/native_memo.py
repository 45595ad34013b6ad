"""Remembers what came of finding or compiling a library."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from tilewright._runtime.backend import Declined

T = TypeVar("T")


class Memo(Generic[T]):
    """`functools.cache` that keeps refusals too, or each new signature would run a compiler."""

    def __init__(self, function: Callable[..., T]) -> None:
        functools.update_wrapper(self, function)
        self._function = function
        self._outcomes: dict[Hashable, T | Declined] = {}

    def __call__(self, *arguments: Hashable) -> T:
        if arguments not in self._outcomes:
            try:
                self._outcomes[arguments] = self._function(*arguments)
            except Declined as refusal:
                self._outcomes[arguments] = copy.copy(refusal)
        outcome = self._outcomes[arguments]
        if isinstance(outcome, Declined):
            raise copy.copy(outcome)  # the traceback of a kept one would keep tensors alive
        return outcome

    def cache_clear(self) -> None:
        self._outcomes.clear()
