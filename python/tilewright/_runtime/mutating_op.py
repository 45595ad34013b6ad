"""Registers an op that writes into its arguments, so that torch.compile keeps its writes right.

torch.compile takes a written view apart into its base and a layout, and Inductor clones that base
where it cannot write in place. Both go wrong if the base starts at an offset within its storage:
the op then reads and writes other elements. So we step in before the call is functionalised.

| The written argument's base                 | What the op gets                           |
|---------------------------------------------|--------------------------------------------|
| Starts at its storage's start               | The argument                               |
| Is an input at an offset, and holds a pool  | A view that the op builds itself, in place |
| May be anything else at an offset           | A copy, which is then written back         |
"""

from collections.abc import Callable, Collection, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from tilewright._runtime.traced import base_of, is_input_of_its_own, may_start_at_an_offset

_Function = Callable[..., Any]

_library = torch.library.Library("tilewright", "DEF")


def register(
    name: str, arguments: str, run: _Function, trace: _Function, pools: Collection[str] = ()
) -> Any:
    """Returns the op. `trace` stands in for `run` on fake tensors.

    `pools` names the arguments of which a call writes so little that a copy would dwarf it.
    """
    op = _define(name, f"({arguments}) -> ()", run, trace)
    written = written_places(op)
    in_pools = [place for place in written if op._schema.arguments[place].name in pools]

    def run_on_bases(layouts: Sequence[int], *values: Any) -> None:
        run(*_to_views(values, written, layouts))

    if in_pools:
        schema = f"(SymInt[] layouts, {arguments}) -> ()"
        on_bases = _define(f"_{name}_on_bases", schema, run_on_bases, lambda *_: None)

    def functionalise(mode: Any, _: Any, types: Any, given: Sequence[Any], keywords: Any) -> None:
        def call(function: Any, *values: Any, **keywords: Any) -> Any:
            return mode.__torch_dispatch__(function, types, values, keywords)

        tensors = {place: given[place] for place in written if given[place] is not None}
        offset = {place for place, tensor in tensors.items() if may_start_at_an_offset(tensor)}
        kept = {
            p for p in offset if p in in_pools and is_input_of_its_own(given[p], tensors.values())
        }
        copies = {place: call(_copy, given[place]) for place in sorted(offset - kept)}
        values = [copies.get(place, value) for place, value in enumerate(given)]
        if kept:
            call(on_bases, *_to_bases(values, written), **keywords)
        else:
            call(op, *values, **keywords)
        for place, copy in copies.items():
            call(torch.ops.aten.copy_.default, given[place], copy)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, functionalise, lib=_library)
    return op


def written_places(op: Any) -> list[int]:
    return [place for place, argument in enumerate(op._schema.arguments) if argument.is_write]


def _define(name: str, schema: str, run: _Function, trace: _Function) -> Any:
    _library.define(name + schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tilewright::{name}", trace, lib=_library)
    return getattr(torch.ops.tilewright, name).default


# Inductor would drop a `clone`.
_copy = _define(
    "_copy", "(Tensor x) -> Tensor", lambda x: torch.empty_like(x).copy_(x), torch.empty_like
)


def _to_bases(values: Sequence[Any], written: Sequence[int]) -> tuple[Any, ...]:
    """Puts the layouts first: each a view's rank, its offset from its base, shape and strides."""
    values, layouts = list(values), []
    for place in written:
        if (view := values[place]) is not None:
            values[place] = base = base_of(view)
            offset = view.storage_offset() - base.storage_offset()
            layouts += [view.dim(), offset, *view.shape, *view.stride()]
    return layouts, *values


def _to_views(values: Sequence[Any], written: Sequence[int], layouts: Sequence[int]) -> list[Any]:
    values, numbers = list(values), iter(layouts)
    for place in written:
        base: Tensor | None = values[place]
        if base is not None:
            rank, offset = islice(numbers, 2)
            shape, strides = (list(islice(numbers, rank)) for _ in range(2))
            values[place] = base.as_strided(shape, strides, base.storage_offset() + offset)
    return values
