"""Reads a call of flash-linear-attention's, and makes it with our op."""

import inspect
from typing import Any

from tilewright.integrations.fla._entries import Entry

Arguments = dict[str, Any]

OPERANDS = ("q", "k", "v", "g", "beta")
GATES = ("A_log", "dt_bias")
_AS_GIVEN = ("scale", "initial_state", "cu_seqlens")
_FLAGS = (
    "output_final_state",
    "state_v_first",
    "use_qk_l2norm_in_kernel",
    "use_beta_sigmoid_in_kernel",
)

# What these say holds of our ops as they are: they read the bounds on the device, can be captured
# in a graph, and are stable under any gate.
_MET = ("cu_seqlens_cpu", "use_graph", "max_num_seqs", "safe_gate")
_NO_DEFAULT = object()


class Signature:
    """Sorts the arguments of an entry into those that we follow, and the rest."""

    def __init__(self, entry: Entry) -> None:
        parameters = inspect.signature(entry.function).parameters.values()
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._followed = {*OPERANDS, *GATES, *_AS_GIVEN, *_FLAGS, *_MET, "use_gate_in_kernel"}
        self._followed |= {"lower_bound"} if entry.is_kda else set()

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        """As `inspect.Signature.bind` with defaults, which is slow beside a short call."""
        given = dict(zip(self._positional, args, strict=False))
        if len(given) < len(args) or not given.keys().isdisjoint(kwargs):
            raise TypeError("it is given too many arguments, or one twice")
        return self._defaults | given | kwargs

    def unfollowed(self, arguments: Arguments) -> list[str]:
        """The others, unless they are left at their defaults."""
        return [
            name
            for name, value in arguments.items()
            if name not in self._followed and value is not self._defaults.get(name, _NO_DEFAULT)
        ]


def call(entry: Entry, arguments: Arguments, backend: str | None) -> Any:
    """Returns the outputs and the final states, as the entry does."""
    operands = [arguments[name] for name in OPERANDS]
    options = {name: arguments[name] for name in _AS_GIVEN}
    options |= {name: bool(arguments[name]) for name in _FLAGS}  # models pass None too
    return entry.op(*operands, **options, **_gates(entry, arguments), backend=backend)


def _gates(entry: Entry, arguments: Arguments) -> Arguments:
    if not arguments.get("use_gate_in_kernel"):
        return {}
    # FLA reads them as flat, and Kimi's checkpoints have them with more axes.
    gates = {name: x.flatten() for name in GATES if (x := arguments.get(name)) is not None}
    bound = {"lower_bound": arguments["lower_bound"]} if entry.is_kda else {}
    return {"use_gate_in_kernel": True, **gates, **bound}
