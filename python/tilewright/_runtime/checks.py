"""Argument checks whose messages name the op, the argument, what was expected and what came."""

from collections.abc import Collection, Sequence
from typing import NoReturn

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
HALF_DTYPES = (torch.float16, torch.bfloat16)


class Checker:
    """Checks the arguments of one call. The first tensor that it sees sets the device."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._first: tuple[str, torch.device] | None = None

    def wrong_value(self, name: str, expected: str, got: object) -> NoReturn:
        raise ValueError(f"{self._op}: {name} must be {expected}, got {got}")

    def wrong_type(self, name: str, expected: str, got: object) -> NoReturn:
        raise TypeError(f"{self._op}: {name} must be {expected}, got {got}")

    def tensor(
        self,
        name: str,
        value: object,
        shape: Sequence[int | str],
        dtypes: Collection[torch.dtype],
        *,
        written: bool = False,
    ) -> None:
        """In `shape`, a number is a required size and a string names a free one."""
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
        if written and _overlaps_itself(value):
            got = f"shape {list(value.shape)} with strides {list(value.stride())}"
            self.wrong_value(name, "a view whose elements do not share memory", got)

    def integer(self, name: str, value: object, *, least: int, most: int | None = None) -> None:
        if isinstance(value, bool) or not isinstance(value, int | torch.SymInt):
            self.wrong_type(name, "an int", repr(value))
        if value < least or (most is not None and value > most):
            expected = f"at least {least}" if most is None else f"from {least} to {most}"
            self.wrong_value(name, expected, value)

    def number(self, name: str, value: object) -> None:
        if isinstance(value, bool) or not isinstance(value, int | float | torch.SymFloat):
            self.wrong_type(name, "a float", repr(value))

    def flag(self, name: str, value: object) -> None:
        if not isinstance(value, bool):
            self.wrong_type(name, "a bool", repr(value))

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


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements surely share an address: a broadcast, or more elements than room."""
    if tensor.numel() == 0:
        return False
    steps = [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]
    room = 1 + sum((size - 1) * stride for size, stride in steps)
    return any(stride == 0 for _, stride in steps) or room < tensor.numel()
