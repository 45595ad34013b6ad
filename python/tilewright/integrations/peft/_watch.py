"""Tells whether what was read from a model still holds, in a fraction of the time to read it.

A call may name thousands of matrices, so each check is one pass over a list that runs no Python.
"""

from itertools import repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

_HOOKS = (itemgetter("_forward_hooks"), itemgetter("_forward_pre_hooks"))
_DTYPE, _TRAINING = attrgetter("dtype"), attrgetter("training")


class Watch:
    def __init__(self) -> None:
        self.blind = False  # something was read whose changes we cannot see
        self.dropouts: list[nn.Module] = []  # that are switched off
        self._owners: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._copies: list[dict[str, Any]] = []
        self._states: list[dict[str, Any]] = []
        self._parameters: list[dict[str, Any]] = []
        self._weights: list[Tensor] = []
        self._hooks_ever = RemovableHandle.next_id  # torch numbers all the hooks that it registers
        self._traits: object = None

    def table(self, owner: object, name: str = "_modules") -> dict[str, Any]:
        """An attribute that is a dictionary. Its entries are watched, but not what is in them."""
        state = owner.__dict__
        table: dict[str, Any] = state[name]
        self._owners.append(state)
        self._names.append(name)
        self._copies.append(table.copy())
        return table

    def weight(self, module: nn.Module | None) -> Tensor | None:
        """The weight of `module`, if calling it would only multiply by that."""
        parameters = plain_parameters(module)
        if parameters is None or parameters["bias"] is not None:
            return None
        self._states.append(module.__dict__)
        self._parameters.append(parameters)
        self._weights.append(parameters["weight"])
        return self._weights[-1]

    def start(self) -> None:
        """Call this once all has been read."""
        self._traits = None if self.blind else self._read_traits()

    def holds(self) -> bool:
        if self.blind:
            return False
        if self._hooks_ever != RemovableHandle.next_id:
            if any(any(map(hooks, self._states)) for hooks in _HOOKS):
                return False
            self._hooks_ever = RemovableHandle.next_id
        return (
            list(map(dict.get, self._owners, self._names)) == self._copies
            and not any(map(_TRAINING, self.dropouts))
            and all(map(is_, map(dict.get, self._parameters, repeat("weight")), self._weights))
            and all(map(is_, map(dict.get, self._parameters, repeat("bias")), repeat(None)))
            and self._read_traits() == self._traits
        )

    def _read_traits(self) -> object:
        """A write to `.data` keeps the parameter, and may change its rank, dtype and device."""
        return (
            list(map(dict.get, self._states, repeat("forward"))),
            list(map(Tensor.numel, self._weights)),
            list(map(_DTYPE, self._weights)),
            list(map(Tensor.get_device, self._weights)),
        )


def plain_parameters(module: nn.Module | None) -> dict[str, Any] | None:
    """The weight and bias of `module`, if calling it would only pass them to `linear`."""
    if type(module) is not nn.Linear:
        return None
    state = module.__dict__  # `nn.Module.__getattr__` is slow
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        return None
    if "forward" in state and "_hf_hook" not in state:  # device_map's only move tensors
        return None
    parameters: dict[str, Any] = state["_parameters"]
    weight = parameters.get("weight")
    is_plain = type(weight) is nn.Parameter and not weight.is_meta and "bias" in parameters
    return parameters if is_plain else None
