"""Routes a call to a back end, deciding once per signature, and registers it with torch."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, Generic

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_map

from tilewright._runtime import modes, mutating_op, native
from tilewright._runtime.allocation import allocator_like
from tilewright._runtime.backend import (
    Backend,
    Call,
    Declined,
    Launch,
    NotPreferred,
    do_nothing,
    is_capturing,
    tensors_in,
)
from tilewright._runtime.checks import Checker, ReadsWhatItWrites
from tilewright._runtime.selection import first_to_serve
from tilewright._runtime.signature import is_wrapper, signature_of

_MAX_SIGNATURES = 1 << 14

# How many are active. Under one such as `FakeTensorMode`, a new tensor may be no real one.
_dispatch_modes = torch._C._len_torch_dispatch_stack


class Op(Generic[Call]):
    """An op that only writes into its arguments, which travel together as one named tuple.

    `arguments` is the start of that tuple, in torch's schema language. `added` are its last fields,
    with defaults: in the schema they follow `backend` and `idle`, which so keep their places. Any
    fields between the two stay at their defaults. `backends` is in order of preference.
    `pools` names the caches, of which a call writes only some rows. `validate` sees each signature
    once; `check_indices` sees every call under TILEWRIGHT_CHECK=1. `may_idle` allows `unless`,
    and `when_idle` then runs in an idle call's place.
    """

    def __init__(
        self,
        name: str,
        call_type: type[Call],
        arguments: str,
        *,
        added: Sequence[str] = (),
        family: str,
        backends: Mapping[str, Backend[Call]],
        pools: Collection[str] = (),
        may_idle: bool = False,
        when_idle: Callable[[Call, str | None], None] = lambda call, backend: None,
        validate: Callable[[Checker, Call], None],
        check_indices: Callable[[Checker, Call], None] | None = None,
    ) -> None:
        self.name = name
        self.backends = backends
        self._family = family
        self._validate, self._when_idle = validate, when_idle
        self._check_indices = check_indices
        self._launches: dict[Hashable, Callable[[Any], Any]] = {}
        self._copied: dict[Hashable, int] = {}  # by signature, an input that needs a copy
        self._call_type, self._fields = call_type, list(call_type.__annotations__)
        self._read: native.SignatureReader = native.read_no_signature

        size = self.arity = len(torch._C.parse_schema(f"{name}({arguments}) -> ()").arguments)
        self._may_idle, self._added = may_idle, slice(len(self._fields) - len(added), None)

        def call_of(values: Sequence[Any]) -> Call:
            last = zip(self._fields[self._added], values[size + 1 + may_idle :], strict=False)
            return call_type(*values[:size], **dict(last))

        def idle_of(values: Sequence[Any]) -> Tensor | None:
            return values[size + 1] if may_idle and len(values) > size + 1 else None

        def run(*values: Any) -> None:
            if idle_of(values):
                when_idle(call_of(values), values[size])
            else:
                self._run_registered(call_of(values), *values[size : size + 1])

        def trace(*values: Any) -> None:
            if idle_of(values) is None:  # or else the trace must hold for any sizes
                validate(Checker(name), call_of(values))

        idle = ["Tensor? idle=None"] * may_idle
        arguments = ", ".join([arguments, "str? backend=None", *idle, *added])
        self._registered = mutating_op.register(name, arguments, run, trace, pools)
        self._written = mutating_op.written_places(self._registered)

    def __call__(self, call: Call, backend: str | None) -> None:
        if is_compiling():
            self._registered(*self.in_schema_order(call, backend))
        else:
            self._run(call, backend)

    def unless(self, idle: Tensor | None, call: Call, backend: str | None) -> None:
        """Runs the call unless `idle`, a bool on the CPU, is set. A compiled call reads it anew."""
        if idle is not None and (is_compiling() or _dispatch_modes()):
            self._registered(*self.in_schema_order(call, backend, idle))
        elif idle:
            self._when_idle(call, backend)
        else:
            self(call, backend)

    def in_schema_order(
        self, call: Call, backend: str | None, idle: Tensor | None = None
    ) -> tuple[Any, ...]:
        """The arguments of the registered op."""
        return *call[: self.arity], backend, *[idle] * self._may_idle, *call[self._added]

    def into_new(
        self,
        fields: list[Any],
        allocate: Callable[[Call, torch.dtype | None], Tensor],
        dtype: torch.dtype | None,
        backend: str | None,
    ) -> Tensor:
        """Runs the call with these fields, whose `out` is None, on a new `out`, and returns that.

        `allocate` may decide only by the signature and `dtype`. It is slow beside a launch, so it
        is asked once, and later calls get a tensor of the same layout.
        """
        is_plain = not (is_compiling() or _dispatch_modes() or self._check_indices)
        signature = self._read(fields, torch.is_grad_enabled()) if is_plain else None
        key = (backend, modes.batch_invariant, dtype, signature)
        if signature is not None:
            try:
                repeat: Callable[[list[Any]], Tensor] = self._launches[key]
            except (KeyError, TypeError):  # the latter for an unhashable argument, refused below
                pass
            else:
                return repeat(fields)
        place = self._fields.index("out")
        fields[place] = out = allocate(self._call_type(*fields), dtype)
        call = self._call_type(*fields)
        if signature is None:
            self(call, backend)
        else:
            launch = self._prepare(call, backend)
            _remember(self._launches, key, _on_new(launch, call, place))
            launch(call)
        return out

    def _run_registered(self, call: Call, backend: str | None = None) -> None:
        """Inductor drops a user's copy of a tensor that has no later use. We may need it back."""
        place = self._copied.get(self._signature(call)) if self._copied else None
        if place is None:
            try:
                return self._run(call, backend)
            except ReadsWhatItWrites as overlap:
                place = self._place_of(overlap.read, call)
                _remember(self._copied, self._signature(call), place)
        copy = tree_map(Tensor.clone, call[place])
        fields = [*call[:place], copy, *call[place + 1 :]]
        self._run_registered(self._call_type(*fields), backend)

    def _signature(self, call: Call) -> Hashable:
        return self._read(call, False) or signature_of(call)

    def _place_of(self, read: Tensor, call: Call) -> int:
        places = (place for place in range(len(call)) if place not in self._written)
        return next(p for p in places if any(x is read for x in tensors_in([call[p]])))

    def _run(self, call: Call, backend: str | None = None) -> None:
        grad_enabled = torch.is_grad_enabled()
        try:
            signature = self._read(call, grad_enabled) or signature_of(call)
            key = (backend, modes.batch_invariant, grad_enabled, signature)
            launch = self._launches.get(key)
        except (TypeError, RuntimeError):  # an unhashable argument, or a tensor with no strides
            self._validate_all(call, backend)
            raise
        if launch is None:
            launch = _seen_by_autograd(self._prepare(call, backend), call, self._written)
            _remember(self._launches, key, launch)
        # A CUDA graph cannot hold a read-back, so index checks pause during capture.
        if modes.check_indices and self._check_indices and not is_capturing(next(tensors_in(call))):
            self._check_indices(Checker(self.name), call)
        launch(call)

    def _validate_all(self, call: Call, backend: str | None) -> Checker:
        check = Checker(self.name)
        check.backend(backend)
        self._validate(check, call)
        return check

    def _prepare(self, call: Call, backend: str | None) -> Launch[Call]:
        recheck = self._validate_all(call, backend).on_every_call
        device = next(tensors_in(call)).device
        attempt = partial(self._prepare_on, call=call, forced=backend is not None)
        name, launch = first_to_serve(self.name, self.backends, backend, device, attempt)
        if name == "cuda" and launch is not do_nothing:
            self._read = native.signature_reader(self._family)
        if recheck is None:
            return launch
        check = Checker(self.name)  # a new one, which holds no tensor

        def check_and_launch(call: Call) -> None:
            recheck(check, call)
            launch(call)

        return check_and_launch

    def _prepare_on(self, backend: str, call: Call, *, forced: bool) -> Launch[Call]:
        """One back end's launch for a valid call. Raises `Declined` if it has none."""
        if backend not in self.backends:
            raise Declined(f"{self.name} has only {', '.join(self.backends)}")
        if backend != "torch":
            _require_plain(call)
        try:
            return self.backends[backend](call)
        except NotPreferred as not_preferred:
            if not forced:
                raise
            return not_preferred.prepare()


def _remember(table: dict[Hashable, Any], key: Hashable, value: object) -> None:
    if len(table) >= _MAX_SIGNATURES:
        table.clear()
    table[key] = value


def _require_plain(call: Iterable[Any]) -> None:
    """A kernel sees only a tensor's memory."""
    for tensor in tensors_in(call):
        if is_wrapper(tensor):
            raise Declined(f"it needs plain tensors, and one is of type {type(tensor).__name__}")
        if tensor.is_neg():
            raise Declined("it needs plain tensors, and one is negated lazily: see resolve_neg()")


def _seen_by_autograd(launch: Launch[Call], call: Call, written: Sequence[int]) -> Launch[Call]:
    """Kernels write through addresses, which would not tell a backward pass of the change."""
    first, *others = (place for place in written if call[place] is not None)
    tensors = itemgetter(first, *others) if others else itemgetter(slice(first, first + 1))
    increment_versions = torch._C._increment_version

    def launch_and_count(call: Call) -> None:
        launch(call)
        increment_versions(tensors(call))

    return launch_and_count


def _on_new(launch: Launch[Call], call: Call, place: int) -> Callable[[list[Any]], Tensor]:
    """A launch that takes a call's fields, and first puts a new tensor in their `place`."""
    allocate, call_of = allocator_like(call[place]), partial(tuple.__new__, type(call))

    def repeat(fields: list[Any]) -> Tensor:
        fields[place] = out = allocate()
        launch(call_of(fields))
        return out

    return repeat
