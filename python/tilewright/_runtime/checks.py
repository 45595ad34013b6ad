"""Argument checks whose messages name the op, the argument, what was expected and what came."""

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, TypeGuard

import torch
from torch import Tensor

from tilewright._runtime.backend import BACKENDS
from tilewright._runtime.overlap import has_address, overlap, overlaps_itself, same_view
from tilewright._runtime.signature import MAX_FINITE, MIN_NORMAL

INDEX_DTYPES = (torch.int32, torch.int64)
HALF_DTYPES = (torch.float16, torch.bfloat16)


class ReadsWhatItWrites(ValueError):
    """`read` overlaps a written argument, so a copy of it would make the call valid."""

    def __init__(self, message: str, read: Tensor) -> None:
        super().__init__(message)
        self.read = read

    def __reduce__(self) -> tuple[type[ValueError], tuple[object, ...]]:
        """Another process gets the message alone."""
        return ValueError, self.args


class _Argument(NamedTuple):
    name: str
    tensor: Tensor
    written: bool


class Checker:
    """Checks the arguments of one call. The first tensor that it sees sets the device."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._first: tuple[str, torch.device] | None = None
        self._in_memory: list[_Argument] = []
        self.on_every_call: Callable[[Checker, Any], None] | None = None
        """An op's `validate` sets this to check what a signature does not hold."""

    def wrong_value(self, name: str, expected: str, got: object) -> NoReturn:
        raise ValueError(self._message(name, expected, got))

    def wrong_type(self, name: str, expected: str, got: object) -> NoReturn:
        raise TypeError(self._message(name, expected, got))

    def _message(self, name: str, expected: str, got: object) -> str:
        return f"{self._op}: {name} must be {expected}, got {got}"

    def tensor(
        self,
        name: str,
        value: object,
        shape: Sequence[int | str],
        dtypes: Collection[torch.dtype],
        *,
        written: bool = False,
        may_be: str | None = None,
    ) -> None:
        """In `shape`, a number is a required size and a string names a free one.

        What is `written` must overlap nothing. `may_be` names an earlier argument of which this
        one may be the very same view.
        """
        if not isinstance(value, Tensor):
            self.wrong_type(name, "a tensor", type(value).__name__)
        if value.layout != torch.strided:
            self.wrong_type(name, "a dense tensor", value.layout)
        if value.dtype not in dtypes:
            self.wrong_type(name, " or ".join(map(str, dict.fromkeys(dtypes))), value.dtype)
        if value.dim() != len(shape) or any(
            not isinstance(want, str) and want != size
            for want, size in zip(shape, value.shape, strict=True)
        ):
            self.wrong_value(name, f"of shape [{', '.join(map(str, shape))}]", list(value.shape))
        self._first = self._first or (name, value.device)
        if value.device != self._first[1]:
            self.wrong_value(name, f"on {self._first[1]}, like {self._first[0]}", value.device)
        if value.requires_grad and torch.is_grad_enabled():
            expected = "detached or used under torch.no_grad(), as this op is for inference"
            self.wrong_value(name, expected, "a tensor that requires grad")
        if has_address(value):
            self._memory(_Argument(name, value, written), may_be)

    def _memory(self, new: _Argument, may_be: str | None) -> None:
        if new.written and overlaps_itself(new.tensor):
            got = f"shape {list(new.tensor.shape)} with strides {list(new.tensor.stride())}"
            self.wrong_value(new.name, "a view whose elements do not share memory", got)
        for old in self._in_memory:
            if not (new.written or old.written) or not overlap(new.tensor, old.tensor):
                continue
            if old.name != may_be or not same_view(new.tensor, old.tensor):
                written, other = (new, old) if new.written else (old, new)
                exception = " (or the very same view)" * (old.name == may_be)
                expected = f"apart from {other.name} in memory{exception}, as it is written"
                message = self._message(written.name, expected, "a view that overlaps it")
                if other.written:
                    raise ValueError(message)
                raise ReadsWhatItWrites(message, other.tensor)
        self._in_memory.append(new)

    def integer(self, name: str, value: object, *, min: int, max: int | None = None) -> None:
        if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
            self.wrong_type(name, "an int", repr(value))
        if value < min or (max is not None and value > max):
            expected = f"at least {min}" if max is None else f"from {min} to {max}"
            self.wrong_value(name, expected, value)

    def number(self, name: str, value: object, *, wide: bool = False) -> None:
        """Finite in fp32, or in fp64 if `wide`.

        A signature holds little of a float, so only `on_every_call` may tell two normal fp32
        numbers of one sign apart.
        """
        if isinstance(value, bool) or not isinstance(value, int | float | torch.SymFloat):
            self.wrong_type(name, "a float", repr(value))
        if _is_known(value) and not abs(value) <= (sys.float_info.max if wide else MAX_FINITE):
            self.wrong_value(name, f"finite in {'fp64' if wide else 'fp32'}", value)

    def epsilon(self, name: str, value: float) -> None:
        self.number(name, value)
        if _is_known(value) and value < MIN_NORMAL:  # the public ops have applied `nonzero_eps`
            self.wrong_value(name, f"at least {0 if value < 0 else MIN_NORMAL:.3g}", value)

    def divisor(self, name: str, value: float) -> None:
        self.number(name, value)
        if _is_known(value) and value < MIN_NORMAL:
            self.wrong_value(name, f"positive, and at least {MIN_NORMAL:.3g}", value)

    def flag(self, name: str, value: object) -> None:
        if not isinstance(value, bool):
            self.wrong_type(name, "a bool", repr(value))

    def backend(self, backend: str | None) -> None:
        if backend is not None and backend not in BACKENDS:
            self.wrong_value("backend", f"None or one of {', '.join(BACKENDS)}", repr(backend))

    def indices(self, name: str, values: Tensor, limit: int, *, distinct: bool = False) -> None:
        """Read `values` back and check that each is -1 or below `limit`."""
        wide = values.long()
        stray = wide[(wide < -1) | (wide >= limit)]
        if stray.numel():
            self.wrong_value(name, f"-1 or in [0, {limit})", int(stray[0]))
        if distinct:
            live, counts = wide[wide >= 0].unique(return_counts=True)
            repeated = live[counts > 1]
            if repeated.numel():
                self.wrong_value(name, "free of repeats", f"{int(repeated[0])} more than once")


def nonzero_eps(eps: float) -> float:
    """An eps that fp32 holds as 0 would turn a row of zeros into NaN. A bad one passes through."""
    is_number = isinstance(eps, (float, int)) and eps is not False
    return MIN_NORMAL if is_number and 0 <= eps < MIN_NORMAL else eps


def _is_known(number: object) -> TypeGuard[float]:
    """A traced number is checked when its call runs."""
    return not torch.compiler.is_dynamo_compiling() and isinstance(number, int | float)
