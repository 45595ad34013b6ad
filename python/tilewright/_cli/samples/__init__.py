"""One call of each op, for `info` and `demo`.

To add a family, add a module here whose `MAKERS` lists a `Maker` for each of its ops.
"""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from tilewright._runtime.backend import Declined
from tilewright._runtime.dispatch import Op

_REFUSAL = "cannot serve this call: "


@dataclass(frozen=True)
class Sample:
    """`call(backend=...)` writes `outputs`, which after one call should be near `expected`."""

    op: Op[Any]
    shapes: str
    call: Callable[..., object]
    outputs: Sequence[Tensor]
    expected: Sequence[Tensor]
    tolerance: float = 5e-3
    unless_forced: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    """For a back end that asks more when it is not forced, a check that raises `Declined`."""

    def not_preferred(self, backend: str) -> str | None:
        """The back end's reason for leaving the call to the next one, unless it is forced."""
        try:
            if backend in self.unless_forced:
                self.unless_forced[backend]()
        except Declined as reason:
            return str(reason)
        return None

    def attempt(self, backend: str) -> str | None:
        """Make the call, or return the back end's reason for declining it."""
        try:
            self.call(backend=backend)
        except ValueError as error:
            if _REFUSAL not in str(error):
                raise
            return str(error).partition(_REFUSAL)[2]
        return None

    def error(self) -> float:
        """The largest relative error of an output, in L2 norms. NaN stays NaN."""
        pairs = zip(self.outputs, self.expected, strict=True)
        errors = [(got.float() - right).norm() / right.norm() for got, right in pairs]
        return float(torch.stack(errors).max())


class Maker(Protocol):
    """Makes fresh inputs. `small` asks for a batch that suits a CPU."""

    def __call__(self, device: torch.device, *, small: bool) -> Sample: ...


def makers() -> Iterator[Maker]:
    for family in pkgutil.iter_modules(__path__):
        yield from importlib.import_module(f"{__name__}.{family.name}").MAKERS
